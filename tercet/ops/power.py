"""Pow. Integer powers are exact, and the usual constant exponents need no call to pow."""

import functools
import math

from tercet import dtypes
from tercet.formula import Term, apply, equal, where
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace, broadcast_shape
from tercet.tensor import Tensor

# Each multiplication rounds, so longer products would fall behind pow.
_MAX_MULTIPLIED = 4
# No base but -1, 0 and 1 has a power within 64 bits whose exponent is longer.
_EXPONENT_BITS = 6


def _product(x: Term, count: int) -> Term:
    if count == 1:
        return x
    half = _product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _root(x: Term) -> Term:
    """pow differs from sqrt at -inf and -0."""
    return where(equal(x, -math.inf), math.inf, apply("sqrt", x) + 0.0)


def _constant_power(x: Term, exponent: float) -> Term:
    positive = _root(x) if abs(exponent) == 0.5 else _product(x, int(abs(exponent)))
    return positive if exponent > 0 else 1 / positive


def _integer_power(x: Term, y: Term) -> Term:
    """By squaring. A negative exponent truncates toward zero, as division does."""
    is_odd = (y & 1).cast(dtypes.BOOL)
    result, square = where(is_odd, x, 1), x
    for bit in range(1, _EXPONENT_BITS):
        square = square * square
        result = where((y & (1 << bit)).cast(dtypes.BOOL), result * square, result)
    is_unit = equal(x, 1) | equal(x, -1)
    return where(is_unit | equal(y >> _EXPONENT_BITS, 0), result, 0)


def _power(x: Term, y: Term) -> Term:
    if x.dtype in dtypes.INTEGERS and y.dtype in dtypes.INTEGERS:
        return _integer_power(x, y)
    fits_single = all(dtypes.computed_as(t.dtype) == dtypes.FLOAT32 or t.dtype.itemsize <= 2 for t in (x, y))
    wide = dtypes.FLOAT32 if fits_single else dtypes.FLOAT64
    return apply("pow", x.cast(wide), y.cast(wide)).cast(x.dtype)


@operator("Pow", since=7, layout_role=LayoutRole.FOLLOWS)
def power(trace: Trace, call: Call, x: Tensor, y: Tensor) -> Tensor:
    if y.is_constant and y.size == 1:
        exponent = float(y.array().item())
        is_float = x.dtype in dtypes.FLOATS
        if exponent in range(1, _MAX_MULTIPLIED + 1) or (is_float and exponent in (0.5, -0.5, -1, -2)):
            x = x.broadcast_to(broadcast_shape(x.shape, y.shape))
            return trace.map(functools.partial(_constant_power, exponent=exponent), x)
    return trace.map(_power, x, y)
