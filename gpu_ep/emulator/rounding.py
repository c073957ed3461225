"""Correctly rounded arithmetic in each of PTX's four rounding modes, which NumPy does not offer.

Narrow results are computed in float64 and rounded to odd: an inexact value gets an odd last bit, so it
lies on the same side of every narrower number and midpoint as the exact one, and can be rounded again.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from .datatypes import BF16, F32, F64, Array, DType, bits

MODES = ("rn", "rz", "rm", "rp")
SPLITTER = 2.0**27 + 1  # divides a float64 into halves whose products are exact
SMALLEST_SPLITTABLE = 2.0**-900
BELOW_FLOAT32_MIDPOINT = (1 << 28) - 1


def flush(values: Array) -> Array:
    """Subnormals become zeros of the same sign."""
    subnormal = np.abs(values) < ml_dtypes.finfo(values.dtype).smallest_normal
    return np.where(subnormal, values * np.zeros(1, values.dtype), values) if subnormal.any() else values


def saturate(values: Array) -> Array:
    """Clamp to [0, 1], with NaN as 0."""
    return np.where(values > 0, np.minimum(values, np.ones(1, values.dtype)), np.zeros(1, values.dtype))


def canonical_nan(dtype: DType) -> Array:
    return (~bits(np.zeros(1, dtype)) >> 1).view(dtype)


def redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Turn a result rounded to nearest into one in `mode` or "odd", given the sign of exact - nearest."""
    above, below = error > 0, error < 0
    negative = np.signbit(nearest)
    outward, inward = np.where(negative, below, above), np.where(negative, above, below)
    if mode == "odd":
        return ((bits(nearest) - inward) | (outward | inward)).view(nearest.dtype)
    away = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[mode]
    return (bits(nearest) + (outward & away) - (inward & ~away)).view(nearest.dtype)


def narrow(values: Array, dtype: DType, mode: str) -> Array:
    """Round to a narrower float."""
    if dtype == BF16 and values.dtype == F64:
        values = narrow(values, F32, "odd")  # ml_dtypes would round to nearest twice
    nearest = values.astype(dtype)
    return nearest if mode == "rn" else redirect(nearest, values - nearest.astype(values.dtype), mode)


def from_integer(values: Array, dtype: DType, mode: str) -> Array:
    if values.itemsize < 8:
        return narrow(values.astype(F64), dtype, mode)
    low = values & 0xFFFFFFFF
    nearest, error = _two_sum((values - low).astype(F64), low.astype(F64))
    if dtype == F64:
        return nearest if mode == "rn" else redirect(nearest, error, mode)
    return narrow(redirect(nearest, error, "odd"), dtype, mode)


def add(a: Array, b: Array, mode: str) -> Array:
    return a + b if mode == "rn" else fma(a, np.ones(1, a.dtype), b, mode)


def multiply(a: Array, b: Array, mode: str) -> Array:
    if mode == "rn":
        return a * b
    return fma(a, b, np.full(1, 0.0 if mode == "rm" else -0.0, a.dtype), mode)  # keeps the sign of a zero


def divide(a: Array, b: Array, mode: str) -> Array:
    if mode == "rn":
        return a / b
    if a.dtype != F64:
        return narrow(a.astype(F64) / b.astype(F64), a.dtype, mode)
    return _exactly(lambda x, y: x / y, a / b, np.isfinite(a) & np.isfinite(b) & (b != 0), mode, a, b)


def square_root(a: Array, mode: str) -> Array:
    root = np.sqrt(a)
    return root if mode == "rn" else redirect(root, fma(-root, root, a, "rn"), mode)


def fma(a: Array, b: Array, c: Array, mode: str) -> Array:
    """a * b + c with a single rounding."""
    if mode == "rm":
        return -fma(-a, b, -c, "rp")  # so that an exact cancellation gives -0
    if a.dtype == F64:
        return _fma_float64(a, b, c, mode)
    product, addend = a.astype(F64) * b.astype(F64), c.astype(F64)
    total = product + addend
    # Rounding twice is harmless unless the first lands on a narrow number or halfway between two.
    if not (bits(total) & BELOW_FLOAT32_MIDPOINT).all():
        total = redirect(*_two_sum(product, addend), "odd")
    return narrow(total, a.dtype, mode)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _split(a: Array) -> tuple[Array, Array]:
    scaled = a * SPLITTER
    high = scaled - (scaled - a)
    return high, a - high


def _fma_float64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Boldo and Melquiond's emulation, with rational arithmetic where it would overflow or underflow."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = _two_sum(c, product)
    tail = redirect(*_two_sum(total_error, product_error), "odd")
    finite_factors = np.isfinite(a) & np.isfinite(b)
    regular = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    result = np.where(regular, total + tail, np.where(finite_factors & np.isinf(c), c, total))
    hard = regular & (~np.isfinite(result) | (np.abs(product) < SMALLEST_SPLITTABLE) | (mode != "rn"))
    return _exactly(lambda x, y, z: x * y + z, result, hard, mode, a, b, c)


def _exactly(
    function: Callable[..., Fraction], result: Array, chosen: Array, mode: str, *operands: Array
) -> Array:
    """Recompute the chosen float64 results one at a time."""
    if not chosen.any():
        return result
    columns = np.broadcast_arrays(*operands)
    error = np.zeros_like(result)
    for position in np.flatnonzero(chosen):
        exact = function(*(Fraction(column[position]) for column in columns))
        try:
            nearest = float(exact) if exact or result[position] else result[position]
        except OverflowError:
            nearest = math.inf if exact > 0 else -math.inf
        result[position], error[position] = nearest, int(exact > nearest) - int(exact < nearest)
    return result if mode == "rn" else redirect(result, error, mode)
