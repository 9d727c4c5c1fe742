"""Small .onnx models, the twins of the .tflite ones."""

import numpy as np
from onnx import helper, numpy_helper
from onnx.helper import make_node as node


def value(name, shape, dtype="float32"):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def build(nodes, inputs, outputs, constants=None, domains=()):
    tensors = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()
    ]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 21), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def identity(shape, dtype="float32"):
    nodes = [node("Identity", ["x"], ["y"])]
    return build(nodes, [value("x", shape, dtype)], [value("y", shape, dtype)])


def _layers(op, weights, **attributes):
    names = ["x", *(f"h{layer}" for layer in range(1, len(weights))), "y"]
    nodes = []
    for layer in range(len(weights)):
        nodes.append(node(op, [names[layer], f"w{layer}"], [f"m{layer}"], **attributes))
        nodes.append(node("Relu", [f"m{layer}"], [names[layer + 1]]))
    return nodes, {f"w{layer}": weight for layer, weight in enumerate(weights)}


def dense(weights, batch=None):
    nodes, constants = _layers("MatMul", weights)
    x, y = value("x", (batch, weights[0].shape[0])), value("y", (batch, weights[-1].shape[1]))
    return build(nodes, [x], [y], constants)


def convolutions(kernels, side):
    nodes, constants = _layers("Conv", kernels, pads=[1, 1, 1, 1])
    x = value("x", (1, kernels[0].shape[1], side, side))
    return build(nodes, [x], [value("y", (1, len(kernels[-1]), side, side))], constants)


def lookup(table):
    ids, y = value("ids", (None, None), "int64"), value("y", (None, None, table.shape[1]))
    return build([node("Gather", ["table", "ids"], ["y"])], [ids], [y], {"table": table})


def subtract(shape):
    inputs = [value("a", shape), value("b", shape)]
    return build([node("Sub", ["a", "b"], ["y"])], inputs, [value("y", shape)])


def centre(shape, axis):
    nodes = [node("ReduceMean", ["x", "axes"], ["mean"]), node("Sub", ["x", "mean"], ["y"])]
    return build(nodes, [value("x", shape)], [value("y", shape)], {"axes": [axis]})


def reshape(shape, target):
    y = value("y", [None if size < 0 else size for size in target])
    nodes = [node("Reshape", ["x", "target"], ["y"])]
    return build(nodes, [value("x", shape)], [y], {"target": target})


def nonzero():
    nodes = [node("NonZero", ["x"], ["found"]), node("Transpose", ["found"], ["y"])]
    return build(nodes, [value("x", (None,))], [value("y", (None, 1), "int64")])


def count_to():
    body = helper.make_graph(
        [node("Identity", ["go"], ["go_on"]), node("Add", ["count", "one"], ["next"])],
        "body",
        [value("i", (), "int64"), value("go", (), "bool"), value("count", (), "int64")],
        [value("go_on", (), "bool"), value("next", (), "int64")],
    )
    nodes = [node("Loop", ["n", "true", "zero"], ["y"], body=body)]
    constants = {"true": True, "zero": 0, "one": 1}
    return build(nodes, [value("n", (), "int64")], [value("y", (), "int64")], constants)


def unknown_op(name="Frobnicate"):
    nodes = [node(name, ["x"], ["y"], domain="example")]
    return build(nodes, [value("x", (4,))], [value("y", (4,))], domains=["example"])


def dynamically_quantized():
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    return build(nodes, [value("x", (None, 4))], [value("y", (None, 4))])


def accumulate(width):
    nodes = [node("Add", ["x", "state"], ["next_state"]), node("Mul", ["next_state"] * 2, ["y"])]
    x, state, y, after = (value(name, (None, width)) for name in ("x", "state", "y", "next_state"))
    return build(nodes, [x, state], [y, after])
