"""Between tensors and Python's numbers, which the loops compute with."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def widened(array: np.ndarray) -> np.ndarray:
    """A copy that holds Python's bool, int, float or complex."""
    return (array if array.dtype.kind in "biuc" else array.astype(np.float64)).astype(object)


def narrowed(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats round, and integers wrap around."""
    if is_integer(dtype):
        wrapped = [int(value) % 2**64 for value in array.flat]
        return np.array(wrapped, np.uint64).astype(dtype).reshape(array.shape)
    with np.errstate(over="ignore"):
        return array.astype(np.complex128 if dtype.kind == "c" else np.float64).astype(dtype)


def largest(values: Iterable[Any]) -> Any:
    """The first NaN, or else the first of the largest values."""
    return max(values, key=nan_first)


def smallest(values: Iterable[Any]) -> Any:
    return max(values, key=lambda value: nan_first(-value))


def nan_first(value: Any) -> tuple[bool, Any]:
    """A sort key under which every NaN is equal, and above any number."""
    return (True, 0) if math.isnan(value) else (False, value)
