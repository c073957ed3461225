"""Comparison and selection."""

import ml_dtypes
import numpy as np

from .. import rounding
from ..datatypes import PAIRS, PRED, TYPES, Array, DType, is_float
from ..decoder import Decoder, Function, Reader, Step
from ..threads import Group
from .floating import halves, pair

INTEGER_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
FLOAT_COMPARISONS: dict[str, Function] = {
    **INTEGER_COMPARISONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
COMBINATIONS: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),
    "subnormal": lambda a: _is_subnormal(a),
}


def _is_subnormal(a: Array) -> Array:
    return (a != 0) & (np.abs(a) < ml_dtypes.finfo(a.dtype).smallest_normal)


def _comparison(decoder: Decoder) -> Function:
    dtype = PAIRS.get(decoder.types[-1], decoder.dtype)
    table = FLOAT_COMPARISONS if is_float(dtype) else INTEGER_COMPARISONS
    compare = table[decoder.require(*table)]
    if decoder.take("ftz"):
        return lambda a, b: compare(rounding.flush(a), rounding.flush(b))
    return compare


def _outcomes(decoder: Decoder) -> Function:
    """Gives two predicates: one for each half of a pair, or else the test and its opposite."""
    compare, half = _comparison(decoder), PAIRS.get(decoder.types[-1])
    a, b = (decoder.source(operand, decoder.dtype) for operand in decoder.operands[1:3])
    combination = decoder.take(*COMBINATIONS)
    c: Reader | None = decoder.source(decoder.operands[3], PRED) if combination else None

    def outcomes(registers: dict[str, Array]) -> Array:
        if half is None:
            first = compare(a(registers), b(registers))
            both = np.stack([first, ~first])
        else:
            both = np.stack(list(map(compare, halves(a(registers), half), halves(b(registers), half))))
        return COMBINATIONS[combination](both, c(registers)) if combination and c else both

    return outcomes


def decode_setp(decoder: Decoder) -> Step:
    if len(decoder.operands) == 3 and "|" not in decoder.operands[0] and decoder.types[-1] not in PAIRS:
        return decoder.compute(_comparison(decoder), PRED, decoder.dtype, decoder.dtype)
    outcomes = _outcomes(decoder)
    write_first, write_second = decoder.target_and_predicate(PRED)

    def step(group: Group) -> None:
        first, second = outcomes(group.registers)
        write_first(group.registers, first)
        write_second(group.registers, second)

    return step


def _truth(dtype: DType) -> Array:
    return np.ones(1, dtype) if is_float(dtype) else ~np.zeros(1, dtype)


def decode_set(decoder: Decoder) -> Step:
    result, paired = TYPES[decoder.types[0]], decoder.types[-1] in PAIRS
    true = _truth(PAIRS.get(decoder.types[0], np.dtype(np.uint16)) if paired else result)
    outcomes, write = _outcomes(decoder), decoder.target(decoder.operands[0], result)

    def step(group: Group) -> None:
        values = np.where(outcomes(group.registers), true, np.zeros_like(true))
        write(group.registers, pair(*values) if paired else values[0])

    return step


def _select(a: Array, b: Array, chosen: Array) -> Array:
    if chosen.size == 1:
        return a if chosen[0] else b
    return np.where(chosen, a, b)


def decode_slct(decoder: Decoder) -> Step:
    dtype = TYPES[decoder.types[0]]
    return decoder.compute(lambda a, b, c: _select(a, b, c >= 0), dtype, dtype, dtype, decoder.dtype)


DECODERS = {
    "setp": decode_setp,
    "set": decode_set,
    "selp": lambda decoder: decoder.compute(_select, decoder.dtype, decoder.dtype, decoder.dtype, PRED),
    "slct": decode_slct,
    "testp": lambda decoder: decoder.compute(CLASSES[decoder.require(*CLASSES)], PRED, decoder.dtype),
}
