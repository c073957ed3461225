"""The small network that `tercet run` uses when it is given no model. Its weights are random."""

import numpy as np
import onnx

_GRAPH = """
<ir_version: 10, opset_import: ["" : 19]>
small_residual_network (float[batch, 3, 64, 64] image) => (float[batch, 10] logits) {
    [stem] features = Conv <pads = [1, 1, 1, 1]> (image, stem_weights, stem_bias)
    [stem_relu] active = Relu (features)
    [pool] pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
    [block] change = Conv <pads = [1, 1, 1, 1]> (pooled, block_weights, block_bias)
    [residual] sum = Add (change, pooled)
    [block_relu] refined = Relu (sum)
    [average] means = GlobalAveragePool (refined)
    [flatten] vector = Flatten (means)
    [classifier] logits = Gemm <transB = 1> (vector, class_weights, class_bias)
}
"""
_WEIGHT_SHAPES = {"stem": (32, 3, 3, 3), "block": (32, 32, 3, 3), "class": (10, 32)}


def demo_model() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    for layer, shape in _WEIGHT_SHAPES.items():
        for name, size in ((f"{layer}_weights", shape), (f"{layer}_bias", shape[:1])):
            values = rng.normal(0, 0.1, size).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model
