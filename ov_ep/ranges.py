"""The values that OpenVINO is known to compute with correctly."""

import numpy as np
import onnx_ir as ir

# It holds int64 in 32 bits, and takes int32 through float32 in many kernels.
MAX_EXACT_INTEGER = 1 << 24
MAX_FLOAT = float(np.finfo(np.float32).max)

_EXTREMES = "ov_ep.extremes"


def is_within(array: np.ndarray, low: float, high: float) -> bool:
    """False for NaN."""
    return not array.size or bool(low <= array.min() and array.max() <= high)


def is_exact(array: np.ndarray) -> bool:
    return array.dtype.kind != "i" or is_within(array, -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER)


def extremes(value: ir.Value, array: np.ndarray) -> tuple[float, float]:
    """The least and greatest element, or NaN twice. A constant of the model is read only once."""
    if _EXTREMES in value.meta:
        return value.meta[_EXTREMES]
    found = (float(array.min()), float(array.max())) if array.size else (0.0, 0.0)
    if value.const_value is not None:
        value.meta[_EXTREMES] = found
    return found
