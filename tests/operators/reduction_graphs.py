"""Graphs whose inputs are declared from their feeds, for the tests of reductions and the layers made of them."""

import numpy as np
import onnx
import support


def graph(body, feeds, outputs="float[] y", opset=22):
    inputs = ", ".join(
        f"{onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(a.dtype)).lower()}[] {name}"
        for name, a in feeds.items()
    )
    proto = support.model(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset)
    proto.opset_import.extend(onnx.helper.make_opsetid(d, 1) for d in ("com.microsoft", "ai.onnx.preview"))
    return proto


def run(body, outputs="float[] y", opset=22, provider="cpu", **feeds):
    return support.run(graph(body, feeds, outputs, opset), feeds, provider)


def assert_matches_ort(body, outputs="float[] y", opset=22, provider="cpu", **feeds):
    proto = graph(body, feeds, outputs, opset)
    for actual, expected in zip(
        support.run(proto, feeds, provider), support.run_ort(proto, feeds), strict=True
    ):
        if expected.dtype.kind == "f":
            assert support.relative_error(actual, expected) < 1e-5
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def whole_numbers(*shape, dtype=np.int64, low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)
