"""Models whose signature is taken from their feeds, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support import cpu, cuda, model, run, run_ort

PROVIDERS = pytest.mark.parametrize("provider", [cpu(), cuda()], ids=["cpu", "cuda"])


def graph(body, feeds, opset=22, outputs="y", **constants):
    """Inputs have the types and ranks of `feeds`, and any size. Outputs have the first input's type."""
    types = {
        name: onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
        for name, array in feeds.items()
    }
    shapes = {name: f"[{', '.join('?' * a.ndim)}]" if a.ndim else "" for name, a in feeds.items()}
    inputs = ", ".join(f"{types[name]}{shapes[name]} {name}" for name in feeds)
    results = ", ".join(f"{next(iter(types.values()))}[] {name}" for name in outputs.split())
    constants = {name: np.asarray(value) for name, value in constants.items()}
    return model(f"g ({inputs}) => ({results}) {{ {body} }}", opset, **constants)


def attributes(**values):
    """As ONNX text. None is left out."""
    given = [f"{name}={value!r}".replace("'", '"') for name, value in values.items() if value is not None]
    return f"<{', '.join(given)}>" if given else ""


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def assert_matches_ort(proto, feeds, provider="cpu", tolerance=0.0):
    for result, expected in zip(run(proto, feeds, provider), run_ort(proto, feeds), strict=True):
        if tolerance:
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)


def of_type(dtype, *shape):
    """Small values, none of them zero, in any type."""
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 7 + 1
    if dtype is str:
        return values.astype(str).astype(object)
    return (values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)
