"""The types of 8 bits and fewer that kernels cannot compute with, as formulas on the byte that holds each."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tercet import dtypes
from tercet.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8
from tercet.formula import Term, equal, is_nan, maximum, minimum, where
from tercet.ops.trace import Trace
from tercet.tensor import Tensor

INTEGERS = tuple(map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2)))
# Powers of two, without a sign or a zero.
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


class _Format(NamedTuple):
    """A sign, an exponent and a mantissa. A code is the last two together, and grows with the magnitude."""

    sign_bit: int
    mantissa_bits: int
    # The exponent of the smallest normal number.
    least_exponent: int
    largest_code: int
    nan_code: int
    has_nan: bool
    has_infinity: bool

    @property
    def nan_is_negative_zero(self) -> bool:
        return self.has_nan and self.nan_code == 1 << self.sign_bit


@functools.cache
def _format_of(dtype: np.dtype) -> _Format:
    info = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):
        samples = np.array([float(info.max), math.nan, math.inf]).astype(dtype)
    largest, nan, _ = samples.view(UINT8).tolist()
    values = samples.astype(FLOAT32).tolist()
    return _Format(
        info.bits - 1, info.nmant, info.minexp, largest, nan, math.isnan(values[1]), math.isinf(values[2])
    )


def is_integer(dtype: np.dtype) -> bool:
    return dtype in dtypes.INTEGERS or dtype in INTEGERS


def width_of(dtype: np.dtype) -> int:
    """In bits."""
    if dtype in dtypes.ARITHMETIC or dtype.itemsize > 1:
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype).bits


def stored(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in dtypes.ARITHMETIC else tensor.as_bits()


def map_values(trace: Trace, y: Tensor, function: Callable[..., Term], *operands: Tensor) -> Tensor:
    """`Trace.map_into` on any real types. `function` gets decoded terms, and must `encode` its result."""

    def on_bits(*terms: Term) -> Term:
        return function(*(decode(term, operand.dtype) for term, operand in zip(terms, operands)))

    trace.map_into(stored(y), on_bits, *map(stored, operands))
    return y


def decode(bits: Term, dtype: np.dtype) -> Term:
    """A narrow type as int32 or float32, which hold all of its values. Other types are left as they are."""
    if dtype in dtypes.ARITHMETIC:
        return bits
    word = bits.cast(INT32)
    if dtype in INTEGERS:
        width = width_of(dtype)
        is_signed = ml_dtypes.iinfo(dtype).min < 0
        return (word << (32 - width)) >> (32 - width) if is_signed else word & ((1 << width) - 1)
    if dtype == E8M0:
        power = where(equal(word, 0), 2.0**-127, (word << 23).bitcast(FLOAT32))
        return where(equal(word, 255), math.nan, power)
    return _decode_float(word, _format_of(dtype))


def _decode_float(word: Term, form: _Format) -> Term:
    code = word & ((1 << form.sign_bit) - 1)
    normal = ((code << (23 - form.mantissa_bits)) + ((126 + form.least_exponent) << 23)).bitcast(FLOAT32)
    subnormal = code.cast(FLOAT32) * 2.0 ** (form.least_exponent - form.mantissa_bits)
    size = where(code < 1 << form.mantissa_bits, subnormal, normal)
    if form.has_nan:
        is_special = equal(word, form.nan_code) if form.nan_is_negative_zero else code > form.largest_code
        size = where(is_special, math.nan, size)
    if form.has_infinity:
        size = where(equal(code, form.largest_code + 1), math.inf, size)
    return (size.bitcast(INT32) | (word >> form.sign_bit << 31)).bitcast(FLOAT32)


def encode(x: Term, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Term:
    """x converted as Cast does it. A narrow type comes back as its byte."""
    if dtype in dtypes.ARITHMETIC:
        return x.cast(dtype)
    if dtype in INTEGERS:
        if x.dtype in dtypes.FLOATS:
            # ONNX leaves a float that is out of range undefined. ml_dtypes makes it 0.
            limits = ml_dtypes.iinfo(dtype)
            x = where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
        return x.cast(UINT8) & ((1 << width_of(dtype)) - 1)
    if dtype == E8M0:
        return _encode_power(x.cast(FLOAT64), saturate, round_mode).cast(UINT8)
    # An integer that float32 would round is far beyond every one of these formats.
    return _encode_float(x if x.dtype == FLOAT64 else x.cast(FLOAT32), _format_of(dtype), saturate).cast(
        UINT8
    )


def _encode_float(x: Term, form: _Format, saturate: bool) -> Term:
    word, source = INT64 if x.dtype == FLOAT64 else INT32, np.finfo(x.dtype)
    size, dropped = abs(x), source.nmant - form.mantissa_bits
    raw = size.bitcast(word)
    rounded = (raw + ((raw >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped
    normal = rounded - ((form.least_exponent - source.minexp) << form.mantissa_bits)
    # Adding this makes the hardware round to the format's smallest step, and leaves the count in the low bits.
    anchor = np.array(2.0 ** (form.least_exponent + dropped), x.dtype)
    subnormal = (size + float(anchor)).bitcast(word) - int(anchor.view(word))
    # Where the format has an infinity or a NaN to overflow into, it is the next code up.
    ceiling = form.largest_code + (form.has_nan and not saturate)
    code = minimum(where(size < 2.0**form.least_exponent, subnormal, normal), ceiling)
    code = where(is_nan(x), form.nan_code, code)
    is_negative = x.bitcast(word) < 0
    if form.nan_is_negative_zero:
        is_negative &= code > 0
    return where(is_negative, code | (1 << form.sign_bit), code)


def _encode_power(x: Term, saturate: bool, round_mode: str) -> Term:
    size = abs(x)
    carry = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}[round_mode]
    code = ((size.bitcast(INT64) + carry) >> 52) - (1023 - 127)
    if saturate:
        return where(is_nan(x), 255, minimum(maximum(code, 0), 254))
    return where((size >= 2.0**-127) & (size <= 2.0**127), code, 255)
