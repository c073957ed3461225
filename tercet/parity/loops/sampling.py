"""RoiAlign and GridSample."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tercet.parity.loops.numbers import is_integer, largest, narrowed, widened

# A pixel's position along one axis, and its weight.
Tap = tuple[int, float]

_MAX_SAMPLES = 2**15
_CUBIC_SLOPE = -0.75
# Beyond any image, yet small enough that neighbouring taps stay apart.
_FAR = 2.0**40


def _weighted(plane: np.ndarray, taps: Sequence[Sequence[Tap]]) -> list[Any]:
    """Each pixel that the taps along all axes select, times its weights."""
    return [
        plane[tuple(position for position, _ in corner)] * math.prod(weight for _, weight in corner)
        for corner in itertools.product(*taps)
    ]


def _roi_taps(position: float, size: int) -> list[Tap]:
    if not -1 <= position <= size:
        return []
    position = min(max(position, 0), size - 1)
    low = math.floor(position)
    return [(low, 1 - (position - low)), (min(low + 1, size - 1), position - low)]


def _bin_samples(
    start: float, length: float, bins: int, ratio: int, size: int
) -> list[list[list[Tap]]] | None:
    """Along one axis, the taps of each sample of each bin. None for a box that cannot be sampled."""
    if not math.isfinite(length):
        return None
    step = length / bins
    count = ratio if ratio > 0 else math.ceil(step)
    if count > _MAX_SAMPLES:
        return None
    return [
        [_roi_taps(start + (b + (s + 0.5) / count) * step, size) for s in range(count)] for b in range(bins)
    ]


def roi_align(
    x: np.ndarray,
    rois: np.ndarray,
    batch_indices: np.ndarray,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> np.ndarray:
    values, scale = widened(x), float(np.float32(spatial_scale))
    half_pixel = coordinate_transformation_mode == "half_pixel"
    y = np.full((len(rois), x.shape[1], output_height, output_width), math.nan, object)
    for r, (box, n) in enumerate(zip(widened(rois), batch_indices)):
        if not 0 <= n < len(x):
            raise IndexError(n)
        left, top, right, bottom = (corner * scale - (0.5 if half_pixel else 0) for corner in box)
        width, height = right - left, bottom - top
        if not half_pixel and math.isfinite(width + height):
            width, height = max(width, 1), max(height, 1)
        rows = _bin_samples(top, height, output_height, sampling_ratio, x.shape[2])
        columns = _bin_samples(left, width, output_width, sampling_ratio, x.shape[3])
        if rows is None or columns is None:
            continue
        for c, i, j in np.ndindex(y.shape[1:]):
            points = itertools.product(rows[i], columns[j])
            samples = [_weighted(values[n, c], taps) or [0] for taps in points]
            terms = [term for sample in samples for term in sample] or [0]
            y[r, c, i, j] = largest(terms) if mode == "max" else sum(terms) / max(len(samples), 1)
    return narrowed(y, x.dtype)


def _cubic_weight(distance: float) -> float:
    """Keys' convolution kernel."""
    if distance <= 1:
        return (_CUBIC_SLOPE + 2) * distance**3 - (_CUBIC_SLOPE + 3) * distance**2 + 1
    return _CUBIC_SLOPE * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def _reflected(pixel: int, size: int, align_corners: int) -> int:
    """The mirrors stand on the edge pixels' centres with align_corners, and else on their outer sides."""
    there = list(range(size))
    back = there[-2:0:-1] if align_corners else there[::-1]
    return (there + back)[pixel % (size + len(back))]


def _grid_taps(coordinate: float, size: int, mode: str, padding: str, align_corners: int) -> list[Tap] | None:
    """The taps along one axis. None for a coordinate that names no place."""
    if math.isnan(coordinate) or (math.isinf(coordinate) and padding == "reflection"):
        return None
    coordinate = min(max(coordinate, -_FAR), _FAR)
    at = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    low = math.floor(at)
    if mode == "nearest":
        taps = [(round(at), 1.0)]
    elif mode in ("linear", "bilinear"):
        taps = [(pixel, 1 - abs(at - pixel)) for pixel in (low, low + 1)]
    else:
        taps = [(pixel, _cubic_weight(abs(at - pixel))) for pixel in range(low - 1, low + 3)]
    if padding == "border":
        return [(min(max(pixel, 0), size - 1), weight) for pixel, weight in taps]
    if padding == "reflection":
        return [(_reflected(pixel, size, align_corners), weight) for pixel, weight in taps]
    return [(pixel, weight) for pixel, weight in taps if 0 <= pixel < size]


def _blend_as(value: Any, dtype: np.dtype) -> Any:
    """Integers truncate and saturate. NaN has no integer or truth value, and becomes zero."""
    if dtype.kind in "biu" and math.isnan(value):
        return 0
    if is_integer(dtype):
        return min(max(math.trunc(value), np.iinfo(dtype).min), np.iinfo(dtype).max)
    return value


def grid_sample(
    x: np.ndarray, grid: np.ndarray, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> np.ndarray:
    shape, is_nearest = (*x.shape[:2], *grid.shape[1:-1]), mode == "nearest"
    if is_nearest:
        values, y = x, np.full(shape, "" if x.dtype == object else 0, x.dtype)
    else:
        values, y = widened(x), np.empty(shape, object)
    coordinates = widened(grid)
    for n, *position in np.ndindex(grid.shape[:-1]):
        # The grid lists the fastest axis first.
        point = zip(coordinates[n, *position][::-1], x.shape[2:])
        axes = [_grid_taps(at, size, mode, padding_mode, align_corners) for at, size in point]
        taps = [axis for axis in axes if axis is not None]
        for c in range(x.shape[1]):
            if not is_nearest:
                blend = sum(_weighted(values[n, c], taps)) if taps == axes else math.nan
                y[n, c, *position] = _blend_as(blend, x.dtype)
            elif all(axes):
                y[n, c, *position] = values[n, c, *(axis[0][0] for axis in taps)]
    return y if is_nearest else narrowed(y, x.dtype)
