"""Floating-point arithmetic. The `.approx` forms give accurate results, which their error bounds allow."""

import functools

import numpy as np

from .. import rounding
from ..datatypes import F64, PAIRS, U32, Array, DType, bits
from ..decoder import Decoder, Function, Step


def sign_bit(values: Array) -> int:
    return 1 << 8 * values.itemsize - 1


def extremum(a: Array, b: Array, largest: bool, keep_nan: bool) -> Array:
    """+0 counts as larger than -0. A single NaN is dropped unless `keep_nan`."""
    result = np.fmax(a, b) if largest else np.fmin(a, b)
    tied = a == b
    if tied.any():
        result = np.where(tied, (bits(a) & bits(b) if largest else bits(a) | bits(b)).view(a.dtype), result)
    nan = np.isnan(a) | np.isnan(b) if keep_nan else np.isnan(result)
    return np.where(nan, rounding.canonical_nan(a.dtype), result) if nan.any() else result


def relu(values: Array) -> Array:
    return extremum(values, np.zeros(1, values.dtype), largest=True, keep_nan=True)


def accurately(function: Function) -> Function:
    return lambda a: function(a.astype(F64)).astype(a.dtype)


# These take the rounding mode as their last argument. The number is how many operands they have.
ROUNDED: dict[str, tuple[int, Function]] = {
    "add": (2, rounding.add),
    "sub": (2, lambda a, b, mode: a - b if mode == "rn" else rounding.add(a, -b, mode)),
    "mul": (2, rounding.multiply),
    "fma": (3, rounding.fma),
    "mad": (3, rounding.fma),
    "div": (2, rounding.divide),
    "rcp": (1, lambda a, mode: rounding.divide(np.ones(1, a.dtype), a, mode)),
    "sqrt": (1, rounding.square_root),
}
UNROUNDED: dict[str, tuple[int, Function]] = {
    "abs": (1, lambda a: (bits(a) & sign_bit(a) - 1).view(a.dtype)),
    "neg": (1, lambda a: (bits(a) ^ sign_bit(a)).view(a.dtype)),
    "copysign": (2, lambda sign, magnitude: np.copysign(magnitude, sign)),
    "min": (2, functools.partial(extremum, largest=False, keep_nan=False)),
    "max": (2, functools.partial(extremum, largest=True, keep_nan=False)),
    "min.NaN": (2, functools.partial(extremum, largest=False, keep_nan=True)),
    "max.NaN": (2, functools.partial(extremum, largest=True, keep_nan=True)),
    "div.approx": (2, np.divide),
    "div.full": (2, np.divide),
    "rcp.approx": (1, np.reciprocal),
    "sqrt.approx": (1, np.sqrt),
    "rsqrt.approx": (1, accurately(lambda a: 1 / np.sqrt(a))),
    "ex2.approx": (1, accurately(np.exp2)),
    "lg2.approx": (1, accurately(np.log2)),
    "tanh.approx": (1, accurately(np.tanh)),
    "sin.approx": (1, accurately(np.sin)),
    "cos.approx": (1, accurately(np.cos)),
}
CLAMPS: dict[str, Function] = {"sat": rounding.saturate, "relu": relu}


def flushing(function: Function) -> Function:
    return lambda *operands: rounding.flush(function(*map(rounding.flush, operands)))


def followed_by(function: Function, finish: Function) -> Function:
    return lambda *operands: finish(function(*operands))


def halves(pairs: Array, dtype: DType) -> tuple[Array, Array]:
    return pairs.astype(np.uint16).view(dtype), (pairs >> 16).astype(np.uint16).view(dtype)


def pair(low: Array, high: Array) -> Array:
    return bits(high).astype(U32) << 16 | bits(low)


def on_pairs(function: Function, dtype: DType) -> Function:
    """Apply a 16-bit operation to both halves of 32-bit registers."""
    return lambda *operands: pair(*map(function, *(halves(operand, dtype) for operand in operands)))


def decode(decoder: Decoder) -> Step:
    ftz, clamp = decoder.take("ftz"), decoder.take(*CLAMPS)
    key = ".".join([decoder.name, *decoder.modifiers])
    if key in UNROUNDED:
        arity, function = UNROUNDED[key]
        decoder.modifiers.clear()
    elif decoder.name in ROUNDED:
        arity, function = ROUNDED[decoder.name]
        function = functools.partial(function, mode=decoder.take(*rounding.MODES) or "rn")
    else:
        raise decoder.unknown()
    if ftz:
        function = flushing(function)
    if clamp:
        function = followed_by(function, CLAMPS[clamp])
    if decoder.types[-1] in PAIRS:
        function = on_pairs(function, PAIRS[decoder.types[-1]])
    return decoder.compute(function, *[decoder.dtype] * (arity + 1))
