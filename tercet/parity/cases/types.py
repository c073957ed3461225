"""Short names for element types, which keep each row of the tables on one line."""

import ml_dtypes
import numpy as np

from tercet import dtypes

BF16, F16, F32, F64 = dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
I8, I16, I32, I64, U8, U16, U32, U64 = dtypes.INTEGERS
C64, C128 = np.dtype(np.complex64), np.dtype(np.complex128)
BOOL, STRING = dtypes.BOOL, dtypes.STRING

# What every version of the scatter operators and of GridSample takes.
CLASSIC: tuple[np.dtype, ...] = (F32, F16, F64, *dtypes.INTEGERS, BOOL, C64, C128, STRING)
NARROW = tuple(
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn", "int4", "uint4"),
    )
)
