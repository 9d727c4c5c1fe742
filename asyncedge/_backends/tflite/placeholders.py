"""Finding lengths for dynamic axes at which a model can be loaded.

A runtime starts out with the lengths in the file, where converters write 1. A U-Net, or a model
that cuts audio into frames, cannot be allocated at that.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping

from ..._errors import LoadError
from ..protocol import OpenShape, Program, Settings
from ..source import Source
from .graph import read_graph
from .schema import TensorField

# Multiples of the usual strides and frames.
_LENGTHS = (64, 160, 960, 16_000)
_MOST_ELEMENTS = 2**22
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
    graph, tried = read_graph(content), []
    for length in _LENGTHS:
        edits = {}
        for entry in graph.entries:
            for name, index in zip(entry.signature.inputs, entry.inputs, strict=True):
                tensor = graph.subgraphs[entry.subgraph].tensors[index]
                shape = _filled_in(tensor.declared_shape, given.get(name), length)
                if shape != tensor.shape and len(shape) == len(tensor.shape):
                    edits[tensor.table.span(TensorField.SHAPE, 4)[0]] = shape
        if edits and edits not in tried:
            tried.append(edits)
            edited = bytearray(content)
            for position, shape in edits.items():
                struct.pack_into(f"<{len(shape)}i", edited, position, *shape)
            yield bytes(edited)


def _filled_in(declared: OpenShape, given: OpenShape | None, length: int) -> tuple[int, ...]:
    wanted = dict(enumerate(given or ()))
    sizes = [wanted.get(axis) if size is None else size for axis, size in enumerate(declared)]
    if None in sizes[1:]:
        sizes[0] = sizes[0] or 1  # The batch.
    if math.prod(size or length for size in sizes) > _MOST_ELEMENTS:
        length = _LENGTHS[0]
    return tuple(size or length for size in sizes)
