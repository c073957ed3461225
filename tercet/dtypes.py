"""Element types, and what kernels do with each."""

import functools

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
UINT32 = np.dtype(np.uint32)
UINT64 = np.dtype(np.uint64)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
STRING = np.dtype(object)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
# Kernels compute with these. They see the rest (float8, 4-bit, complex) only as bits.
ARITHMETIC = (*FLOATS, *INTEGERS, BOOL)


def computed_as(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def bits_of(dtype: np.dtype) -> np.dtype:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def lowest(dtype: np.dtype) -> float:
    """The identity of max."""
    return -np.inf if dtype in FLOATS else int(np.iinfo(dtype).min)


# Cached because NumPy works a name out anew each time, and binding asks for thousands.
@functools.cache
def name_of(dtype: np.dtype) -> str:
    return "string" if dtype == STRING else dtype.name
