"""The largest or smallest element along an axis, and where it is. NaN is the extreme in both directions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import (
    Pointer,
    Vector,
    convert,
    helper,
    iota,
    load,
    local,
    reduce_lanes,
    splat,
    store,
    where,
)
from cpu_ep.kernels.reducers import beats
from tercet.dtypes import INT64


def _keeper(largest: bool, select_last: bool) -> Any:
    """A helper that takes the next element into account, for elements that come in order."""

    @helper
    def keep(best: Vector, place: Vector, value: Vector, position: Any) -> Any:
        a, b = (best, value) if select_last else (value, best)
        strictly = beats(a, b) if largest else ~(a >= b) & (b == b)
        wins = ~strictly if select_last else strictly
        return where(wins, value, best), where(wins, position, place)

    return keep


def rows(
    largest: bool, select_last: bool, dtype: np.dtype, position_type: np.dtype, lanes: int
) -> Callable[..., None]:
    keep = _keeper(largest, select_last)
    across_values = "maximum" if largest else "minimum"
    across_places = "maximum" if select_last else "minimum"

    def kernel(first: int, last: int, x: Pointer, values: Pointer, places: Pointer, length: int) -> None:
        """An item is one row. Each lane keeps its own best, and the lanes are compared at the end."""
        top = local(dtype, 1)
        for row in range(first, last):
            source = x + row * length
            best, place = load(source, lanes), iota(position_type, lanes)
            for i in range(lanes, length, lanes):
                start = min(i, length - lanes)
                best, place = keep(
                    best, place, load(source + start, lanes), iota(position_type, lanes) + start
                )
            store(top, reduce_lanes(best, across_values))
            tied = where((best == top[0]) | ~(best == best), place, 0 if select_last else length)
            values[row] = top[0]
            store(places + row, convert(reduce_lanes(tied, across_places), INT64))

    return kernel


def columns(largest: bool, select_last: bool, position_type: np.dtype, lanes: int) -> Callable[..., None]:
    keep = _keeper(largest, select_last)

    def kernel(
        first: int, last: int, x: Pointer, values: Pointer, places: Pointer, length: int, inner: int
    ) -> None:
        """An item is one vector of adjacent columns."""
        vectors = -(-inner // lanes)
        for item in range(first, last):
            outer, column = item // vectors, min(item % vectors * lanes, inner - lanes)
            source = x + (outer * length * inner + column)
            best, place = load(source, lanes), splat(0, position_type, lanes)
            for i in range(1, length):
                best, place = keep(best, place, load(source + i * inner, lanes), i)
            store(values + (outer * inner + column), best)
            store(places + (outer * inner + column), convert(place, INT64))

    return kernel
