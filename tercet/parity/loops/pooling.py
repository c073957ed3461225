"""MaxPool, AveragePool, LpPool and their global forms."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tercet.parity.loops.numbers import is_integer, nan_first, narrowed, widened


class Taps(NamedTuple):
    """One window along one axis."""

    inside: list[int]
    # How many taps lie in the input or its padding. With ceil_mode some lie beyond both.
    padded_count: int


def _taps(positions: list[int], size: int, pad_after: int) -> Taps:
    return Taps([at for at in positions if 0 <= at < size], sum(at < size + pad_after for at in positions))


def _windows(
    shape: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[list[Taps]]:
    """The windows along each spatial axis."""
    axes = []
    for axis, size in enumerate(shape):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        offsets = [tap * dilation for tap in range(kernel_shape[axis])]
        before, after = (pads[axis], pads[axis + len(shape)]) if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            origins = range(0, size, stride)
            missing = max(origins[-1] + offsets[-1] + 1 - size, 0) if origins else 0
            before, after = math.floor(missing / 2), math.ceil(missing / 2)
            if auto_pad == "SAME_LOWER":
                before, after = after, before
            starts = [origin - before for origin in origins]
        else:
            rounded = math.ceil if ceil_mode else math.floor
            count = rounded((before + size + after - offsets[-1] - 1) / stride + 1)
            starts = [position * stride - before for position in range(count)]
            if ceil_mode and starts and starts[-1] >= size:
                starts.pop()
        axes.append([_taps([start + offset for offset in offsets], size, after) for start in starts])
    return axes


def _pool(x: np.ndarray, reduce: Callable[[dict[tuple, Any], int], Any], **geometry: Any) -> np.ndarray:
    """`reduce` gets a window's values by position in row-major order, and its size with the padding."""
    axes, values = _windows(x.shape[2:], **geometry), widened(x)
    y = np.empty((*x.shape[:2], *map(len, axes)), object)
    for n, c, *position in np.ndindex(y.shape):
        window = [axis[at] for axis, at in zip(axes, position)]
        places = itertools.product([n], [c], *(taps.inside for taps in window))
        padded_count = math.prod(taps.padded_count for taps in window)
        y[n, c, *position] = reduce({place: values[place] for place in places}, padded_count)
    return y


def max_pool(x: np.ndarray, storage_order: int = 0, **geometry: Any) -> tuple[np.ndarray, np.ndarray]:
    def place_of_largest(window: dict[tuple, Any], _: int) -> tuple | None:
        return max(window, key=lambda place: nan_first(window[place]), default=None)

    places = _pool(x, place_of_largest, **geometry)
    y = np.full(places.shape, np.iinfo(x.dtype).min if is_integer(x.dtype) else -np.inf, x.dtype)
    indices = np.full(places.shape, -1, np.int64)
    spatial = range(2, x.ndim)
    slowest_first = [0, 1, *(reversed(spatial) if storage_order else spatial)]
    for position, place in np.ndenumerate(places):
        if place is not None:
            index = 0
            for axis in slowest_first:
                index = index * x.shape[axis] + place[axis]
            y[position], indices[position] = x[place], index
    return y, indices


def average_pool(x: np.ndarray, count_include_pad: int = 0, **geometry: Any) -> np.ndarray:
    def mean(window: dict[tuple, Any], padded_count: int) -> float:
        return sum(window.values()) / (padded_count if count_include_pad else len(window)) if window else 0

    return narrowed(_pool(x, mean, **geometry), x.dtype)


def lp_pool(x: np.ndarray, p: float = 2, **geometry: Any) -> np.ndarray:
    def norm(window: dict[tuple, Any], _: int) -> float:
        return sum(abs(value) ** p for value in window.values()) ** (1 / p)

    return narrowed(_pool(x, norm, **geometry), x.dtype)


def global_max_pool(x: np.ndarray) -> np.ndarray:
    return max_pool(x, kernel_shape=x.shape[2:])[0]


def global_average_pool(x: np.ndarray) -> np.ndarray:
    return average_pool(x, kernel_shape=x.shape[2:])


def global_lp_pool(x: np.ndarray, p: float = 2) -> np.ndarray:
    return lp_pool(x, p, kernel_shape=x.shape[2:])
