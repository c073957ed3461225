"""Choosing elements: the top k of each row, and the true ones of a mask."""

from collections.abc import Callable
from typing import Any

from cpu_ep.kernels.intrinsics import Pointer, helper, load, local, reduce_lanes, store
from tercet.dtypes import BOOL


def top_k(descending: bool, lanes: int) -> Callable[..., None]:
    @helper
    def is_before(a: Any, b: Any) -> bool:
        high, low = (a, b) if descending else (b, a)
        return (not high <= low) & (low == low)

    @helper
    def is_after(a: Any, place_a: int, b: Any, place_b: int) -> bool:
        return is_before(b, a) | ((not is_before(a, b)) & (place_a > place_b))

    @helper
    def sink(values: Pointer, places: Pointer, size: int, hole: int, value: Any, place: int) -> None:
        """Puts an element into a heap whose root sorts last, at or below `hole`."""
        while 2 * hole + 1 < size:
            left, right = 2 * hole + 1, min(2 * hole + 2, size - 1)
            child = left + is_after(values[right], places[right], values[left], places[left])
            if not is_after(values[child], places[child], value, place):
                break
            values[hole], places[hole] = values[child], places[child]
            hole = child
        values[hole], places[hole] = value, place

    def kernel(first: int, last: int, x: Pointer, y: Pointer, indices: Pointer, length: int, k: int) -> None:
        """An item is one row. Its output is a heap of the best so far, whose root rules most vectors out."""
        is_promising = local(BOOL, 1)
        for row in range(first, last):
            source, values, places = x + row * length, y + row * k, indices + row * k
            for i in range(k - 1, -1, -1):
                sink(values, places, k, i, source[i], i)
            for start in range(k, length, lanes):
                block = load(source + min(start, length - lanes), lanes)
                store(
                    is_promising,
                    reduce_lanes(~(block <= values[0] if descending else block >= values[0]), "or"),
                )
                for i in range(start, min(start + lanes, length) if is_promising[0] else start):
                    if is_before(source[i], values[0]):
                        sink(values, places, k, 0, source[i], i)
            for end in range(k - 1, 0, -1):
                value, place = values[end], places[end]
                values[end], places[end] = values[0], places[0]
                sink(values, places, end, 0, value, place)

    return kernel


def find() -> Callable[..., None]:
    def kernel(first: int, last: int, x: Pointer, y: Pointer, length: int, count: int) -> None:
        """One item. Each position is written and then kept or not, so no branch depends on the mask."""
        found = i = 0
        while found < count and i < length:
            y[found] = i
            found += x[i] != 0
            i += 1
        for rest in range(found, count):
            y[rest] = 0

    return kernel
