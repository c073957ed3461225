"""When two results count as the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tercet import dtypes


class Tolerance(NamedTuple):
    relative: float
    absolute: float


# Inputs are of order 1. The absolute part allows for cancellation and for coordinates rounded to the type
# that is computed in. 16-bit floats compute in float32, and may then round one step apart.
# Types that are not listed must be equal.
TOLERANCES = {
    dtypes.BFLOAT16: Tolerance(2**-7, 1e-5),
    dtypes.FLOAT16: Tolerance(2**-10, 1e-5),
    dtypes.FLOAT32: Tolerance(2e-6, 1e-5),
    dtypes.FLOAT64: Tolerance(1e-14, 1e-13),
    np.dtype(np.complex64): Tolerance(2e-6, 1e-5),
    np.dtype(np.complex128): Tolerance(1e-14, 1e-13),
}


def _agree(actual: np.ndarray, expected: np.ndarray, exact: bool) -> np.ndarray:
    if expected.dtype.kind in "biuO":
        return actual == expected
    tolerance = Tolerance(0, 0) if exact else TOLERANCES.get(expected.dtype, Tolerance(0, 0))
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    return np.isclose(actual.astype(wide), expected.astype(wide), *tolerance, equal_nan=True)


def difference(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], exact: bool = False
) -> str | None:
    """How the outputs differ, or None if they agree. NaN and infinities must be in the same places."""
    if len(actual) != len(expected):
        return f"{len(actual)} outputs, expected {len(expected)}"
    for output, (have, want) in enumerate(zip(actual, expected)):
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            kinds = [f"{dtypes.name_of(array.dtype)}{list(array.shape)}" for array in (have, want)]
            return f"output {output} is {kinds[0]}, expected {kinds[1]}"
        wrong = np.argwhere(~_agree(have, want, exact)).tolist()
        if wrong:
            first = tuple(wrong[0])
            where = f"output {output} differs in {len(wrong)} of {want.size} elements"
            return f"{where}; {wrong[0]} is {have[first]}, expected {want[first]}"
    return None
