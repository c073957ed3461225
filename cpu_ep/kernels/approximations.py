"""float32 maths functions as formulas, which vectorise where calls to the C library cannot.

Each is within 3 units in the last place. The coefficients are minimax fits, lowest power first.
"""

import math

from tercet.dtypes import FLOAT32, INT32
from tercet.formula import Formula, Term, apply, equal, maximum, minimum, polynomial, where

_TANH_NEAR_ZERO = (-0.33333284, 0.13331491, -0.053743497, 0.020650579, -0.005717037)
_ERF_NEAR_ZERO = (0.12837915, -0.37612534, 0.1128223, -0.026781958, 0.005016228, -0.00061112916)
_LOG_ERFC = (
    0.00014171391, -1.129356, -0.6336672, -0.10793105, 0.024897536, -0.0040889406, 0.0004181109, -1.9746883e-05,
)  # fmt: skip
_TWICE_ATANH = (0.66666776, 0.39977527, 0.29872158)
# Few enough bits of ln(2) that its product with any exponent is exact.
_COARSE_LN2 = 0.693359375


def _exp(x: Term) -> Term:
    """2**n * exp(r) with |r| <= ln(2) / 2."""
    x = minimum(maximum(x, -104), 89)
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
    shifted = apply("fma", x, 1 / math.log(2), 12582912.0)
    n = shifted - 12582912.0
    r = apply("fma", n, _COARSE_LN2 - math.log(2), apply("fma", n, -_COARSE_LN2, x))
    result = polynomial(r, [1 / math.factorial(power) for power in range(8)])
    # In two halves, so that results near overflow and subnormal ones come out right.
    whole = shifted.bitcast(INT32) - 0x4B400000
    half = whole >> 1
    for part in (half, whole - half):
        result = result * ((part + 127) << 23).bitcast(FLOAT32)
    return result


def _expm1(x: Term) -> Term:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 10)])
    return where(abs(x) < 0.7, series, _exp(x) - 1)


def _log(x: Term) -> Term:
    """n * ln(2) + log(1 + f) with 1 + f within a factor sqrt(2) of 1, and log(1 + f) = 2 * atanh(f / (2 + f))."""
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**23, x).bitcast(INT32)
    exponent = (bits - 0x3F3504F3) >> 23
    f = (bits - (exponent << 23)).bitcast(FLOAT32) - 1
    n = where(is_subnormal, exponent - 23, exponent).cast(FLOAT32)
    s = f / (f + 2)
    square = s * s
    small = f - s * (f - square * polynomial(square, _TWICE_ATANH))
    result = apply("fma", n, _COARSE_LN2, apply("fma", n, math.log(2) - _COARSE_LN2, small))
    return where(x > 0, where(x < math.inf, result, x), where(equal(x, 0), x - math.inf, math.nan))


def _log1p(x: Term) -> Term:
    """The logarithm of the rounded sum, corrected to first order for what the rounding lost."""
    total = x + 1
    rough = _log(total)
    return where(equal(total, 1), x, where(abs(rough) < math.inf, rough + (x - (total - 1)) / total, rough))


def _tanh(x: Term) -> Term:
    size, square = abs(x), x * x
    near = apply("fma", size * square, polynomial(square, _TANH_NEAR_ZERO), size)
    far = 1 - 2 / (_exp(size + size) + 1)
    return apply("copysign", where(size < 0.625, near, far), x)


def _erf(x: Term) -> Term:
    size = minimum(abs(x), 4)
    near = apply("fma", size, polynomial(size * size, _ERF_NEAR_ZERO), size)
    far = 1 - _exp(polynomial(size, _LOG_ERFC))
    return apply("copysign", where(size < 0.9, near, far), x)


APPROXIMATIONS = {
    function.__name__.lstrip("_"): Formula.of(function, [FLOAT32])
    for function in (_exp, _expm1, _log, _log1p, _tanh, _erf)
}
