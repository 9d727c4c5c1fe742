"""What follows from a .tflite graph's ops: state, cost, and shapes that depend on values."""

import math
from collections.abc import Collection, Sequence

import attrs

from ..._errors import LoadError
from ..._tensors.specs import STRING, Shape, Signature, TensorSpec
from ..protocol import OpenShape, Traits
from .graph import Entry, Graph, Operator, Subgraph
from .schema import ELEMENT_TYPES, OperatorField

# The kernels that make their output dynamic when these operands are not constant.
_SHAPING_OPERANDS = {
    **dict.fromkeys(
        """
        ARG_MAX ARG_MIN BATCH_TO_SPACE_ND BROADCAST_TO EXPAND_DIMS MEAN MIRROR_PAD ONE_HOT PAD PADV2
        REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR RFFT2D SLICE SPACE_TO_BATCH_ND SPARSE_TO_DENSE SPLIT_V
        STRIDED_SLICE SUM TILE TOPK_V2 TRANSPOSE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN
        UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM SCATTER_ND
        """.split(),  # noqa: SIM905
        slice(1, None),
    ),
    **dict.fromkeys(
        """
        CONV_3D_TRANSPOSE FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM SPLIT TRANSPOSE_CONV WHERE
        """.split(),  # noqa: SIM905
        slice(0, 1),
    ),
    **dict.fromkeys(["MULTINOMIAL", "RANGE", "SEGMENT_SUM"], slice(None)),
}
# A handle to a table or a variable is a dynamic tensor too.
_ALWAYS_VALUE_SHAPED = {
    "EMBEDDING_LOOKUP_SPARSE", "HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE", "IF",
    "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "READ_VARIABLE", "SKIP_GRAM", "UNIQUE",
    "VAR_HANDLE", "WHILE",
}  # fmt: skip
# These work out their result early when they can, and then do not write it where they are told.
_MAY_FOLD = {"BROADCAST_ARGS", "RANK", "SHAPE"}

_XNNPACK_CUSTOM_OPS = {
    "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D",
    "odml.scaled_dot_product_attention",
}  # fmt: skip
_BUILT_IN_CUSTOM_OPS = _XNNPACK_CUSTOM_OPS | {
    "AudioSpectrogram", "Mfcc", "NumericVerify", "TFLite_Detection_PostProcess",
    "aeq.hadamard_rotation",
}  # fmt: skip

_PACKING = {
    "BATCH_MATMUL", "CONV_2D", "Convolution2DTransposeBias", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
}  # fmt: skip
_UNPACKING = ("DENSIFY", "DEQUANTIZE")


def _shapes_by_value(op: Operator, subgraph: Subgraph) -> bool:
    if op.is_custom:
        return op.name not in _XNNPACK_CUSTOM_OPS
    if op.name in _ALWAYS_VALUE_SHAPED or op.name.startswith("BUILTIN_"):
        return True
    shape = subgraph.tensors[op.inputs[0]].declared_shape if op.inputs else ()
    if op.name in ("SLICE", "TOPK_V2") and None in shape:
        return True
    if op.name in ("PAD", "PADV2") and not shape:
        return True
    operands = op.inputs[_SHAPING_OPERANDS.get(op.name, slice(0))]
    return not all(subgraph.tensors[index].is_constant for index in operands if index >= 0)


def value_shaped_tensors(subgraph: Subgraph) -> set[int]:
    """The tensors whose shape may be known only during a run."""
    found: set[int] = set()
    for op in subgraph.operators:
        if _shapes_by_value(op, subgraph) or not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def has_dynamic_tensors(entry: Entry, graph: Graph) -> bool:
    """The runtime stops preparing ops at the first dynamic tensor, and a string is one too.

    Any later output then has its old shape until the run. A delegate may change which are later.
    """
    subgraph = graph.subgraphs[entry.subgraph]
    written = (subgraph.tensors[i] for op in subgraph.operators for i in op.outputs if i >= 0)
    makes_strings = any(ELEMENT_TYPES.get(tensor.type) == STRING.name for tensor in written)
    return makes_strings or bool(value_shaped_tensors(subgraph))


def shapes_in_the_file(declared: Signature, shapes: Sequence[Shape]) -> list[OpenShape | None]:
    """What the file says of the outputs, which no longer holds once a fixed axis is resized."""
    outputs = [spec.shape for spec in declared.outputs.values()]
    if all(map(TensorSpec.admits, declared.inputs.values(), shapes)):
        return outputs
    return [shape and (None,) * len(shape) for shape in outputs]


def packs_weights_two_ways(graph: Graph) -> bool:
    """XNNPACK's cache finds packed weights by their buffer, whatever else was packed into them."""
    ways: dict[int, object] = {}
    for subgraph in graph.subgraphs:
        tensors = subgraph.tensors
        unpacked = {op.outputs: op.inputs for op in subgraph.operators if op.name in _UNPACKING}
        for op in subgraph.operators:
            if op.name in _PACKING:
                stored, bias = op.inputs[1:2], op.inputs[2:3]
                for _ in _UNPACKING:
                    stored, bias = unpacked.get(stored, stored), unpacked.get(bias, bias)
                if not (stored and tensors[stored[0]].is_constant):
                    continue
                weights, way = tensors[stored[0]], object()
                if op.name == "FULLY_CONNECTED":  # Signatures of one model often share these.
                    around = [tensors[i] for i in (op.inputs[0], *bias, *op.outputs) if i >= 0]
                    way = weights.shape, [(t.type, t.quantization) for t in (weights, *around)]
                if ways.setdefault(weights.buffer, way) != way:
                    return True
    return False


def tensors_written_in_place(subgraph: Subgraph) -> set[int]:
    """The tensors whose op is sure to fill the memory that LiteRT was given for them."""
    from_inputs = set(subgraph.inputs)
    written: set[int] = set()
    for op in subgraph.operators:
        if op.name not in _MAY_FOLD and not from_inputs.isdisjoint(op.inputs):
            from_inputs.update(op.outputs)
            if not _shapes_by_value(op, subgraph):
                written.update(op.outputs)
    return written


def assigns_variables(graph: Graph) -> bool:
    """Whether a run changes resource variables. Setting them once, at the start, does not count."""
    initialisers = {
        options.scalar(0, "i")
        for subgraph in graph.subgraphs
        for op in subgraph.operators
        if op.name == "CALL_ONCE" and (options := op.table.table(OperatorField.OPTIONS))
    }
    return any(
        op.name == "ASSIGN_VARIABLE"
        for number, subgraph in enumerate(graph.subgraphs)
        if number not in initialisers
        for op in subgraph.operators
    )


def subgraphs_with_variable_tensors(graph: Graph) -> set[int]:
    return {
        number
        for number, subgraph in enumerate(graph.subgraphs)
        if any(tensor.is_variable for tensor in subgraph.tensors)
    }


def traits(graph: Graph, *, stoppable: bool) -> Traits:
    return Traits(
        stoppable=stoppable,
        predictable=not any(map(value_shaped_tensors, graph.subgraphs)),
        hidden_state=assigns_variables(graph) or bool(subgraphs_with_variable_tensors(graph)),
        resizes_fixed_axes=True,
    )


def refuse_unknown_ops(graph: Graph, provided: Collection[str] = ()) -> None:
    """The runtimes notice an unknown op only on reaching it, which may be in some later run."""
    names = {op.name for subgraph in graph.subgraphs for op in subgraph.operators if op.is_custom}
    unknown = sorted(names - _BUILT_IN_CUSTOM_OPS - set(provided))
    if not unknown:
        return
    if "edgetpu-custom-op" in unknown:
        remedy = "it was compiled for an Edge TPU, so attach one or load the file it was made from"
    elif any(name.startswith("Flex") for name in unknown):
        remedy = "Flex ops need TensorFlow, so convert the model again with built-in ops only"
    else:
        remedy = "give their kernels in custom_ops, or export the model without them"
    raise LoadError(f"it uses custom ops that the runtime lacks: {', '.join(unknown)}; {remedy}")


def with_real_output_shapes(entry: Entry, graph: Graph, allocated: list[Shape]) -> Signature:
    """Correct the output shapes in the file, which converters often leave out or get wrong."""
    signature = entry.signature
    subgraph = graph.subgraphs[entry.subgraph]
    value_shaped = value_shaped_tensors(subgraph)
    resizable = any(spec.shape is None or None in spec.shape for spec in signature.inputs.values())
    outputs = []
    for spec, index, shape in zip(
        signature.outputs.values(), entry.outputs, allocated, strict=True
    ):
        if spec.shape is None:
            spec = spec if resizable or index in value_shaped else attrs.evolve(spec, shape=shape)
        elif not spec.admits(shape) and not (index in value_shaped and None in spec.shape):
            spec = attrs.evolve(spec, shape=(None,) * len(shape) if resizable else shape)
        outputs.append(spec)
    return Signature(signature.key, signature.index, list(signature.inputs.values()), outputs)


def estimated_cost(op: Operator, subgraph: Subgraph, dynamic_length: int) -> int:
    """In multiply-adds, were every dynamic axis `dynamic_length` long."""

    def shape(index: int) -> list[int]:
        declared = subgraph.tensors[index].declared_shape
        return [dynamic_length if size is None else size for size in declared[:8]]

    if op.name in _UNPACKING:  # Of weights, which XNNPACK unpacks when compiling.
        return 0
    elements = max((math.prod(shape(i)) for i in op.outputs if i >= 0), default=0)
    first, second = (*map(shape, op.inputs[:2]), [], [])[:2]
    match op.name:
        case "CONV_2D" | "FULLY_CONNECTED" | "TRANSPOSE_CONV":
            per_element = math.prod(second[1:])
        case "DEPTHWISE_CONV_2D" | "CONV_3D":
            per_element = math.prod(second[:-1])
        case "BATCH_MATMUL":
            per_element = max(first[-2:], default=0)
        case _:  # A reduction reads far more than it writes.
            elements, per_element = max(elements, math.prod(first)), 0
    return elements * (per_element + 16)
