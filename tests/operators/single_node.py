"""A model of one node, typed after the arrays that it is given."""

import numpy as np
import onnx
import support

PROVIDERS = {"cpu": "cpu", "cuda": support.cuda()}


def type_name(dtype):
    return onnx.TensorProto.DataType.Name(type_code(dtype)).lower()


def type_code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def node_model(call, arrays, output=None, opset=28, constant=()):
    """`call` is an operator with its attributes. Returns the model and its feeds. None leaves an input out."""
    named = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays) if array is not None}
    constants = {f"x{i}": named.pop(f"x{i}") for i in constant if arrays[i] is not None}
    inputs = ", ".join(f"{type_name(array.dtype)}[] {name}" for name, array in named.items())
    operands = ", ".join('""' if array is None else f"x{i}" for i, array in enumerate(arrays))
    text = f"g ({inputs}) => ({type_name(output or arrays[0].dtype)}[] y) {{ y = {call} ({operands}) }}"
    proto = support.model(text, opset, **constants)
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto, named


def run_node(call, *arrays, provider="cpu", **model_options):
    return support.run(*node_model(call, arrays, **model_options), PROVIDERS[provider])[0]


def run_both(call, *arrays, provider="cpu", opset=21, **model_options):
    """Tercet's result, then ONNX Runtime's."""
    proto, feeds = node_model(call, arrays, opset=opset, **model_options)
    return support.run(proto, feeds, PROVIDERS[provider])[0], support.run_ort(proto, feeds)[0]


def assert_identical(actual, expected):
    """Equal, down to the sign of a zero. Any NaN matches any other."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))
