"""Conversions between types."""

import numpy as np

from .. import rounding
from ..datatypes import F32, F64, PAIRS, TYPES, Array, DType, is_float
from ..decoder import Decoder, Function, Step
from .floating import CLAMPS, followed_by, pair

TO_INTEGRAL: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def float_to_integer(integral: Array, dtype: DType) -> Array:
    """Saturates. NaN gives 0, or only the top bit if either type has 64 bits."""
    limits, wide = np.iinfo(dtype), integral.astype(F64)
    if wide.min() >= limits.min and wide.max() < float(limits.max + 1):
        return wide.astype(dtype)
    result = np.maximum(wide, limits.min).astype(dtype)
    result[wide >= float(limits.max + 1)] = limits.max
    top_bit = limits.min or limits.max // 2 + 1
    result[np.isnan(wide)] = top_bit if 8 in (integral.itemsize, dtype.itemsize) else 0
    return result


def narrow_float(values: Array, dtype: DType, mode: str) -> Array:
    result, nan = rounding.narrow(values, dtype, mode), np.isnan(values)
    if dtype.itemsize == 2 and nan.any():
        result[nan] = rounding.canonical_nan(dtype)
    return result


def _between_integers(decoder: Decoder, result: DType, source: DType) -> Function:
    if not decoder.take("sat"):
        return lambda a: a.astype(result)
    low, high = (
        max(np.iinfo(result).min, np.iinfo(source).min),
        min(np.iinfo(result).max, np.iinfo(source).max),
    )
    return lambda a: a.clip(low, high).astype(result)


def _to_float(decoder: Decoder, result: DType, source: DType) -> Function:
    if integral := decoder.take(*TO_INTEGRAL):
        return followed_by(TO_INTEGRAL[integral], lambda a: a.astype(result, copy=False))
    mode = decoder.take(*rounding.MODES) or "rn"
    if not is_float(source):
        return lambda a: rounding.from_integer(a, result, mode)
    if result == source or result.itemsize > source.itemsize:
        return lambda a: a.astype(result)
    if result.itemsize == source.itemsize:
        return lambda a: narrow_float(a.astype(F32), result, mode)
    return lambda a: narrow_float(a, result, mode)


def decode_cvt(decoder: Decoder) -> Step:
    result_name, source_name = decoder.types
    result, source = PAIRS.get(result_name, TYPES[result_name]), TYPES[source_name]
    if is_float(result):
        convert = _to_float(decoder, result, source)
        if clamp := decoder.take(*CLAMPS):
            convert = followed_by(convert, CLAMPS[clamp])
    elif is_float(source):
        decoder.take("sat")  # implied
        convert = followed_by(
            TO_INTEGRAL[decoder.require(*TO_INTEGRAL)], lambda a: float_to_integer(a, result)
        )
    else:
        convert = _between_integers(decoder, result, source)
    if decoder.take("ftz"):
        convert = followed_by(rounding.flush, convert) if source == F32 else convert
        convert = followed_by(convert, rounding.flush) if result == F32 else convert
    if result_name in PAIRS:
        return decoder.compute(
            lambda high, low: pair(convert(low), convert(high)), TYPES[result_name], source, source
        )
    return decoder.compute(convert, result, source)


DECODERS = {"cvt": decode_cvt}
