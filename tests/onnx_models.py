"""Whole networks with random weights."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def resnet(opset=17):
    """ResNet-18's layers, at an eighth of its width."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def add(operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(values):
        weights.append(numpy_helper.from_array(np.float32(values), f"w{len(weights)}"))
        return weights[-1].name

    def convolve(x, ins, outs, size, stride):
        filters = random.standard_normal((outs, ins, size, size)) / (size * ins**0.5)
        x = add("Conv", x, weight(filters), strides=[stride] * 2, pads=[size // 2] * 4)
        scale, variance = (weight(random.uniform(0.5, 1.5, outs)) for _ in range(2))
        bias, mean = (weight(random.uniform(-0.1, 0.1, outs)) for _ in range(2))
        return add("BatchNormalization", x, scale, bias, mean, variance)

    x, ins = add("Relu", convolve("X", 3, 8, 7, 2)), 8
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for outs in (8, 8, 16, 16, 32, 32, 64, 64):
        stride = outs // ins
        inner = convolve(add("Relu", convolve(x, ins, outs, 3, stride)), outs, outs, 3, 1)
        shortcut = x if stride == 1 else convolve(x, ins, outs, 1, stride)
        x, ins = add("Relu", add("Add", inner, shortcut)), outs
    x = add("Flatten", add("GlobalAveragePool", x))
    add("Gemm", x, weight(random.standard_normal((10, 64))), weight(np.zeros(10)), transB=1)
    nodes[-1].output[0] = "Y"
    image = helper.make_tensor_value_info("X", TensorProto.FLOAT, ["n", 3, "height", "width"])
    scores = helper.make_tensor_value_info("Y", TensorProto.FLOAT, ["n", 10])
    graph = helper.make_graph(nodes, "resnet", [image], [scores], weights)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
