"""Finding lengths for dynamic axes at which a model can be loaded.

A runtime starts out with the lengths in the file, where converters write 1. A U-Net, or a model
that cuts audio into frames, cannot be allocated at that.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping

from ..._errors import LoadError
from ..._tensors.specs import plausible_shapes
from ..protocol import OpenShape, Program, Settings
from ..source import Source
from .graph import read_graph
from .schema import TensorField

_MISFIT = re.compile("failed to (prepare|reshape)")


def load(
    make: Callable[[Source, Settings], Program], source: Source, settings: Settings
) -> Program:
    try:
        return make(source, settings)
    except LoadError as error:
        if not _MISFIT.search(str(error)):
            raise
        remedy = ""
        for content in _with_other_lengths(source.content, settings.shapes):
            try:
                return make(Source(content, source.path), settings)
            except LoadError:
                remedy = "; if it takes only certain lengths, give one with `shapes`"
        raise type(error)(f"{error}{remedy}") from None


def _with_other_lengths(content: bytes, given: Mapping[str, OpenShape]) -> Iterator[bytes]:
    graph = read_graph(content)
    tensors, wanted = [], []
    for entry in graph.entries:
        for name, index in zip(entry.signature.inputs, entry.inputs, strict=True):
            tensor = graph.subgraphs[entry.subgraph].tensors[index]
            if None in tensor.declared_shape and len(tensor.declared_shape) == len(tensor.shape):
                sizes = dict(enumerate(given.get(name, ())))
                tensors.append(tensor)
                wanted.append(
                    [n or sizes.get(axis) for axis, n in enumerate(tensor.declared_shape)]
                )
    for shapes in plausible_shapes(wanted) if tensors else ():
        edited = bytearray(content)
        for tensor, shape in zip(tensors, shapes, strict=True):
            position, _ = tensor.table.span(TensorField.SHAPE, 4)
            struct.pack_into(f"<{len(shape)}i", edited, position, *shape)
        yield bytes(edited)
