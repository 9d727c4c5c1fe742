"""Small .tflite models, written with no converter."""

import numpy as np

from asyncedge._backends.tflite.flatbuffer import Numbers, Scalar, build_prefix
from asyncedge._backends.tflite.schema import ELEMENT_TYPES, OP_NAMES
from asyncedge._tensors.types import element_type

_TYPE_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}
_OPTION_TYPES = {
    "CONV_2D": 1, "FULLY_CONNECTED": 8, "CONCATENATION": 10, "MEAN": 27, "SHAPE": 55,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 71, "IF": 92, "WHILE": 93, "CALL_ONCE": 103, "VAR_HANDLE": 111,
    "HASHTABLE": 107,
}  # fmt: skip
RELU = {0: Scalar(1, "Int8")}
INT32 = {0: Scalar(2, "Int8")}
SUBGRAPHS_1_AND_2 = {0: Scalar(1), 1: Scalar(2)}
KEEP_DIMS = {0: Scalar(1, "Int8")}


class Builder:
    def __init__(self, weights_outside=False):
        self.buffers, self.codes, self.graphs, self.signatures = [b""], [], [], []
        self.weights_outside = weights_outside
        self.extra = {}

    def graph(self):
        self.graphs.append(Graph(self, len(self.graphs)))
        return self.graphs[-1]

    def build(self):
        if not self.weights_outside:
            return self._serialise([{0: data or None} for data in self.buffers])

        def located(start):
            offsets = start + np.cumsum([0] + [len(data) for data in padded])
            return [
                {1: Scalar(int(offset), "Uint64"), 2: Scalar(len(data), "Uint64")} if data else {}
                for offset, data in zip(offsets, self.buffers, strict=False)
            ]

        padded = [data + bytes(-len(data) % 64) for data in self.buffers]
        return self._serialise(located(len(self._serialise(located(2))))) + b"".join(padded)

    def _serialise(self, buffers):
        codes = [
            {0: Scalar(min(code, 127), "Int8"), 1: custom, 3: Scalar(code)}
            for code, custom in self.codes
        ]
        graphs = [graph.table() for graph in self.graphs]
        root = {0: Scalar(3), 1: codes, 2: graphs, 4: buffers, 7: self.signatures or None}
        return build_prefix(root | self.extra, b"TFL3")


class Graph:
    def __init__(self, builder, index):
        self.builder, self.index = builder, index
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []

    def tensor(self, shape, dtype="float32", name=None, quantization=None, extra=None):
        table = {
            0: Numbers([1 if size is None else size for size in shape]),
            1: Scalar(
                dtype if isinstance(dtype, int) else _TYPE_CODES[element_type(dtype).name], "Int8"
            ),
            3: f"t{len(self.tensors)}" if name is None else name,
            7: Numbers([-1 if size is None else size for size in shape]) if None in shape else None,
        }
        if quantization:
            scales, zero_points = map(np.atleast_1d, quantization[:2])
            table[4] = {
                2: Numbers(scales.tolist(), "Float32"),
                3: Numbers(zero_points.tolist(), "Int64"),
                6: Scalar(quantization[2] if len(quantization) > 2 else 0),
            }
        self.tensors.append(table | (extra or {}))
        return len(self.tensors) - 1

    def input(self, name, shape, dtype="float32", quantization=None):
        self.inputs.append(self.tensor(shape, dtype, name, quantization))
        return self.inputs[-1]

    def constant(self, values, dtype="float32", name=None):
        array = np.asarray(values, dtype)
        self.builder.buffers.append(array.tobytes())
        return self.tensor(
            array.shape, dtype, name, extra={2: Scalar(len(self.builder.buffers) - 1)}
        )

    def add(self, op, inputs, outputs, options=None):
        code = (OP_NAMES.index(op), None) if op in OP_NAMES else (OP_NAMES.index("CUSTOM"), op)
        if code not in self.builder.codes:
            self.builder.codes.append(code)
        table = {0: Scalar(self.builder.codes.index(code)), 1: Numbers(inputs), 2: Numbers(outputs)}
        if op in _OPTION_TYPES:
            table |= {3: Scalar(_OPTION_TYPES[op], "Uint8"), 4: options or {}}
        self.operators.append(table)

    def op(self, op, inputs, *tensor, options=None, **keywords):
        output = self.tensor(*tensor, **keywords)
        self.add(op, inputs, [output], options)
        return output

    def sign(self, key, inputs, outputs):
        inputs, outputs = (
            [{0: name, 1: Scalar(index)} for name, index in named.items()]
            for named in (inputs, outputs)
        )
        self.builder.signatures.append({0: inputs, 1: outputs, 2: key, 4: Scalar(self.index)})

    def finish(self, *outputs):
        self.outputs = list(outputs)
        return self.builder

    def table(self):
        return {
            0: self.tensors,
            1: Numbers(self.inputs),
            2: Numbers(self.outputs),
            3: self.operators,
        }


def identity(shape, dtype="float32", quantization=None):
    g = Builder().graph()
    x = g.input("x", shape, dtype, quantization)
    g.sign("serving_default", {"x": x}, {"y": x})
    return g.finish(x).build()


def dense(weights, batch=None, weights_outside=False):
    g = Builder(weights_outside).graph()
    x = g.input("x", (batch, weights[0].shape[0]))
    constants = {}
    for layer, matrix in enumerate(weights):
        if id(matrix) not in constants:
            constants[id(matrix)] = g.constant(matrix.T)
        name = "y" if layer == len(weights) - 1 else None
        shape = (batch, matrix.shape[1])
        x = g.op("FULLY_CONNECTED", [x, constants[id(matrix)], -1], shape, name=name, options=RELU)
    return g.finish(x).build()


def convolutions(kernels, side):
    g = Builder().graph()
    x = g.input("x", (1, side, side, kernels[0].shape[1]))
    for layer, kernel in enumerate(kernels):
        operands = [x, g.constant(kernel.transpose(0, 2, 3, 1)), g.constant(np.zeros(len(kernel)))]
        options = {1: Scalar(1), 2: Scalar(1), 3: Scalar(1, "Int8")}
        name = "y" if layer == len(kernels) - 1 else None
        x = g.op("CONV_2D", operands, (1, side, side, len(kernel)), name=name, options=options)
    return g.finish(x).build()


def lookup(table):
    g = Builder().graph()
    ids = g.input("ids", (None, None), "int64")
    shape = (None, None, table.shape[1])
    return g.finish(g.op("GATHER", [g.constant(table), ids], shape, name="y")).build()


def subtract(shape):
    g = Builder().graph()
    a, b = g.input("a", shape), g.input("b", shape)
    return g.finish(g.op("SUB", [a, b], shape, name="y")).build()


def centre(shape, axis):
    g = Builder().graph()
    x = g.input("x", shape)
    reduced = tuple(1 if index == axis else size for index, size in enumerate(shape))
    mean = g.op("MEAN", [x, g.constant([axis], "int32")], reduced, options=KEEP_DIMS)
    return g.finish(g.op("SUB", [x, mean], shape, name="y")).build()


def reshape(shape, target):
    g = Builder().graph()
    x = g.input("x", shape)
    declared = tuple(None if size < 0 else size for size in target)
    return g.finish(g.op("RESHAPE", [x, g.constant(target, "int32")], declared, name="y")).build()


def nonzero():
    g = Builder().graph()
    x = g.input("x", (None,))
    return g.finish(g.op("WHERE", [x], (None, 1), "int64", name="y")).build()


def count_to():
    builder = Builder()
    main, condition, body = builder.graph(), builder.graph(), builder.graph()
    outputs = [main.tensor((), "int64", "y"), main.tensor((), "int64")]
    state = [main.constant(0, "int64"), main.input("n", (), "int64")]
    main.add("WHILE", state, outputs, SUBGRAPHS_1_AND_2)
    i, n = condition.input("i", (), "int64"), condition.input("n", (), "int64")
    condition.finish(condition.op("LESS", [i, n], (), "bool"))
    i, n = body.input("i", (), "int64"), body.input("n", (), "int64")
    body.finish(body.op("ADD", [i, body.constant(1, "int64")], (), "int64"), n)
    return main.finish(outputs[0]).build()


def unknown_op(name="Frobnicate"):
    """The op comes after one whose shape depends on values, so a runtime meets it only mid-run."""
    g = Builder().graph()
    found = g.op("WHERE", [g.input("x", (4,))], (None, 1), "int64")
    return g.finish(g.op(name, [found], (None, 1), "int64", name="y")).build()


def lstm(size=4):
    """With variable tensors, which LiteRT's C API refuses."""
    random = np.random.default_rng(0)
    g = Builder().graph()
    x = g.input("x", (1, 3, size))
    matrices = [g.constant(random.normal(size=(size, size))) for _ in range(8)]
    biases = [g.constant(random.normal(size=size)) for _ in range(4)]
    state = [g.tensor((1, size), extra={5: Scalar(1, "Int8")}) for _ in range(2)]
    operands = [x, *matrices, -1, -1, -1, *biases, -1, -1, *state]
    tanh = {0: Scalar(4, "Int8")}
    y = g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, (1, 3, size), name="y", options=tanh)
    return g.finish(y).build()


def running_total():
    """With a resource variable, which `reset_all_variables` does not reach."""
    builder = Builder()
    main, setup = builder.graph(), builder.graph()
    resource = 13
    handle = setup.op("VAR_HANDLE", [], (), resource, options={0: "", 1: "total"})
    setup.add("ASSIGN_VARIABLE", [handle, setup.constant([0.0])], [])
    main.add("CALL_ONCE", [], [], {0: Scalar(1)})
    handle = main.op("VAR_HANDLE", [], (), resource, options={0: "", 1: "total"})
    before = main.op("READ_VARIABLE", [handle], (1,))
    total = main.op("ADD", [before, main.input("x", (1,))], (1,), name="y")
    main.add("ASSIGN_VARIABLE", [handle, total], [])
    return main.finish(total).build()


def accumulate(width):
    g = Builder().graph()
    x, state = g.input("x", (None, width)), g.input("state", (None, width))
    total = g.op("ADD", [x, state], (None, width), name="next_state")
    return g.finish(g.op("MUL", [total, total], (None, width), name="y"), total).build()
