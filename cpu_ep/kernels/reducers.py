"""The arithmetic of each kind of pooling, which every pooling loop shares."""

from typing import Any, NamedTuple

import numpy as np

from cpu_ep.kernels.intrinsics import Vector, helper, maximum, power, sqrt, where
from tercet import dtypes

# Larger or fractional exponents go through the maths library.
_MAX_MULTIPLIED_EXPONENT = 16


class Reducer(NamedTuple):
    """A window's result is finish(combine(prepare(a), prepare(b), ...), divisor)."""

    identity: Any
    prepare: Any
    combine: Any
    finish: Any


@helper
def unchanged(value: Vector, divisor: Any = None) -> Vector:
    return value


@helper
def _add(a: Vector, b: Vector) -> Vector:
    return a + b


@helper
def _divide(total: Vector, divisor: Any) -> Vector:
    return total / divisor


def reducer(kind: str, p: float, dtype: np.dtype) -> Reducer:
    if kind == "max":
        return Reducer(dtypes.lowest(dtype), unchanged, maximum, unchanged)
    if kind in ("average", "sum"):
        return Reducer(0, unchanged, _add, _divide if kind == "average" else unchanged)
    whole = int(p) if p == int(p) and p <= _MAX_MULTIPLIED_EXPONENT else 0

    @helper
    def raised(value: Vector) -> Vector:
        result = magnitude = abs(value)
        for _ in range(1, whole):
            result *= magnitude
        return result if whole else power(magnitude, p)

    @helper
    def root(total: Vector, divisor: Any) -> Vector:
        return total if whole == 1 else sqrt(total) if whole == 2 else power(total, 1 / p)

    return Reducer(0.0, raised, _add, root)


@helper
def beats(value: Vector, best: Vector) -> Vector:
    """Larger, or the first NaN."""
    return ~(value <= best) & (best == best)


@helper
def keep_first_best(best: Vector, place: Vector, value: Vector, position: Any) -> Any:
    """For taps that come in window order."""
    wins = beats(value, best)
    return where(wins, value, best), where(wins, position, place)


@helper
def keep_earliest_best(best: Vector, place: Vector, value: Vector, position: Vector) -> Any:
    """For taps that come in any order."""
    wins = beats(value, best) | (~beats(best, value) & (position < place))
    return where(wins, value, best), where(wins, position, place)


@helper
def taps_inside(output: int, axis: Any) -> Any:
    """The first input position that a window reads along one axis, how many it reads, and its divisor."""
    size, kernel, stride, dilation, pad, counted_end = axis
    start = output * stride - pad
    reach = start + (kernel - 1) * dilation
    if start >= 0 and reach < size:
        return start, kernel, kernel
    skipped = max(-(start // dilation), 0)
    count = max(min(-((start - size) // dilation), kernel) - skipped, 0)
    divisor = count if counted_end < 0 else min(-((start - counted_end) // dilation), kernel)
    return start + skipped * dilation, count, max(divisor, 1)


@helper
def taps_skipped(output: int, axis: Any, first: int) -> int:
    """How many of a window's taps come before the first input position that it reads."""
    _, _, stride, dilation, pad, _ = axis
    distance = first - (output * stride - pad)
    return distance // dilation if distance else 0
