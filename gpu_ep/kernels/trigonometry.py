"""float32 sine, cosine and tangent in registers. NVIDIA's own keep large arguments' digits in local memory."""

import math

import numpy as np

from tercet.dtypes import FLOAT32, INT64
from tercet.formula import Formula, Term, apply, equal, polynomial, where

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
# floor(2**198 * 2 / pi), as 64-bit words from the lowest.
_TWO_OVER_PI = (0xD8A5664F10E4107F, 0x09D5F47D4D377036, 0xBE60DB9391054A7F, 0x28, 0)
_QUARTER_TURN = math.pi / 2 * 2.0**-62
_COARSE_QUARTER_TURN = float(np.float32(_QUARTER_TURN))


def _reduced(x: Term) -> tuple[Term, Term]:
    """q modulo 4 and r, where |x| = q * pi / 2 + r and |r| <= pi / 4, by Payne and Hanek's method."""
    bits = abs(x).bitcast(_UINT32).cast(_UINT64)
    mantissa, skipped = (bits & 0x7FFFFF) | 0x800000, 254 - (bits >> 23)
    # Only 96 bits of 2 / pi matter: higher ones add whole turns, and lower ones almost nothing.
    word, shift, zero = skipped >> 6, skipped & 63, bits & 0
    a, b, c = (
        where(equal(word, 0), zero + first, where(equal(word, 1), zero + second, third))
        for first, second, third in (_TWO_OVER_PI[i : i + 3] for i in range(3))
    )
    low, high = (a >> shift) | (b << (64 - shift)), (b >> shift) | (c << (64 - shift))
    turns = mantissa * ((high << 32) | (low >> 32)) + ((mantissa * (low & 0xFFFFFFFF)) >> 32)
    quadrant = (turns + 2**61) >> 62
    rest = (turns - (quadrant << 62)).bitcast(INT64)
    coarse = rest.cast(FLOAT32)
    fine = (rest - coarse.cast(INT64)).cast(FLOAT32) * _QUARTER_TURN
    fine = apply("fma", coarse, _QUARTER_TURN - _COARSE_QUARTER_TURN, fine)
    # Adding x - x makes NaN of infinities too.
    r = apply("fma", coarse, _COARSE_QUARTER_TURN, fine) + (x - x)
    is_small = abs(x) < math.pi / 4
    return where(is_small, 0, quadrant.cast(_UINT32)), where(is_small, abs(x), r)


def _sine(quadrant: Term, r: Term) -> Term:
    square = r * r
    odd, even = (
        polynomial(square, [(-1) ** (n // 2) / math.factorial(n) for n in powers])
        for powers in (range(3, 11, 2), range(0, 12, 2))
    )
    result = where(equal(quadrant & 1, 0), apply("fma", r * square, odd, r), even)
    return where(equal(quadrant & 2, 0), result, -result)


def _sin(x: Term) -> Term:
    return _sine(*_reduced(x)) * apply("copysign", 1, x)


def _cos(x: Term) -> Term:
    quadrant, r = _reduced(x)
    return _sine(quadrant + 1, r)


def _tan(x: Term) -> Term:
    return _sin(x) / _cos(x)


TRIGONOMETRY = {f.__name__.lstrip("_"): Formula.of(f, [FLOAT32]) for f in (_sin, _cos, _tan)}
