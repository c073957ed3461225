"""The values that OpenVINO is known to compute with correctly."""

import numpy as np

# It holds int64 in 32 bits, and takes int32 through float32 in many kernels.
MAX_EXACT_INTEGER = 1 << 24


def is_within(array: np.ndarray, low: float, high: float) -> bool:
    """False for NaN."""
    return not array.size or bool(low <= array.min() and array.max() <= high)


def is_exact(integers: np.ndarray) -> bool:
    return is_within(integers, -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER)


def is_moderate(floats: np.ndarray) -> bool:
    """Finite, and so far from overflow that the squares have a finite sum. It takes one pass and no copy."""
    flat = floats.reshape(-1)
    # Unlike np.dot, einsum wakes no BLAS threads to spin against OpenVINO's.
    return bool(np.einsum("i,i", flat, flat) < np.inf)
