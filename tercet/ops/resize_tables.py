"""The geometry of Resize: which inputs each output reads along one axis, and with what weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tercet.dtypes import FLOAT32, INT64
from tercet.errors import require
from tercet.ops.definition import Call, axes_of
from tercet.tensor import Shape

_TRANSFORMATIONS = (
    # The first is also what the versions without the attribute do.
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# A coordinate this close to a half is one that float32 rounded away from it.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class ResizedAxis(NamedTuple):
    inputs: int
    outputs: int
    scale: float = 1.0
    # The part of the input that tf_crop_and_resize reads.
    start: float = 0.0
    end: float = 1.0

    @property
    def is_unchanged(self) -> bool:
        return self == ResizedAxis(self.inputs, self.inputs)


def transformation_of(call: Call) -> str:
    return call.choice("coordinate_transformation_mode", *_TRANSFORMATIONS)


def resized_axes(
    call: Call, shape: Shape, roi: list[float], scales: list[float], sizes: list[int]
) -> list[ResizedAxis]:
    """One for each axis of the input. An empty list is an input that is left out."""
    axes = axes_of(call.get("axes") or range(len(shape)), len(shape))
    require(bool(scales) != bool(sizes), "exactly one of scales and sizes must be given")
    require(len(scales or sizes) == len(axes), f"scales or sizes must have {len(axes)} values")
    extents = [shape[axis] for axis in axes]
    if sizes:
        scales, sizes = _fit(call, extents, sizes)
    else:
        require(
            all(0 < scale < 2**62 for scale in scales), f"the scales {scales} must be positive and finite"
        )
        # In float32, a scale of 0.7 makes 7 of 10, which is what its author meant.
        sizes = [int(np.float32(scale) * np.float32(extent)) for scale, extent in zip(scales, extents)]
        sizes = [extent if scale == 1 else size for scale, extent, size in zip(scales, extents, sizes)]
    if transformation_of(call) != "tf_crop_and_resize":
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    is_valid = len(roi) == 2 * len(axes) and all(map(math.isfinite, roi))
    require(is_valid, f"roi must have {2 * len(axes)} finite values")
    given = dict(zip(axes, map(ResizedAxis, extents, sizes, scales, roi, roi[len(axes) :])))
    return [given.get(axis, ResizedAxis(extent, extent)) for axis, extent in enumerate(shape)]


def _fit(call: Call, extents: list[int], sizes: list[int]) -> tuple[list[float], list[int]]:
    """The scales and the true sizes, when sizes are asked for."""
    require(min(sizes) >= 0, f"the sizes {sizes} must not be negative")
    require(all(extent or not size for extent, size in zip(extents, sizes)), "an empty axis cannot grow")
    scales = [size / extent if extent else 1.0 for size, extent in zip(sizes, extents)]
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return scales, sizes
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [scale] * len(sizes), [int(scale * extent + 0.5) for extent in extents]


def coordinates(call: Call, axis: ResizedAxis, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """Where each output lies in the input. In float32, ties fall as they do in ONNX Runtime."""
    inputs, outputs, scale, start, end = np.array(axis, dtype)
    positions, mode = np.arange(axis.outputs).astype(dtype), transformation_of(call)
    if mode == "asymmetric":
        return positions / scale
    if mode == "tf_half_pixel_for_nn":
        return (positions + 0.5) / scale
    if mode == "tf_crop_and_resize":
        if outputs == 1:
            return positions + 0.5 * (start + end) * (inputs - 1)
        return start * (inputs - 1) + positions * (end - start) * (inputs - 1) / (outputs - 1)
    if outputs == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return positions
    if mode == "align_corners":
        return positions * (inputs - 1) / (outputs - 1)
    if mode == "half_pixel_symmetric":
        offset = inputs / 2 * (1 - outputs / (scale * inputs))
        return (offset + (positions.astype(np.float64) + 0.5) / scale - 0.5).astype(dtype)
    return (positions + 0.5) / scale - 0.5


def _inside(places: np.ndarray, axis: ResizedAxis) -> np.ndarray:
    return np.clip(np.nan_to_num(places.astype(np.float64)), 0, axis.inputs - 1)


def nearest_inputs(call: Call, axis: ResizedAxis) -> np.ndarray:
    rounding = "ceil" if axis.scale < 1 else "floor"
    if "nearest_mode" in call.attributes:
        rounding = call.choice("nearest_mode", *_ROUNDINGS)
    return _ROUNDINGS[rounding](_inside(coordinates(call, axis), axis)).astype(INT64)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def weighted_inputs(call: Call, axis: ResizedAxis, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, both [taps, outputs], for linear or cubic interpolation."""
    places, is_cubic = coordinates(call, axis, dtype).astype(np.float64), call["mode"] == "cubic"
    if transformation_of(call) == "tf_crop_and_resize":
        places = _inside(places, axis)
    squeeze = min(axis.scale, 1.0) if call.get("antialias") else 1.0
    reach = math.ceil((2 if is_cubic else 1) / squeeze)
    taps = np.floor(places).astype(INT64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - places) * squeeze
    weights = _cubic(distance, call.get("cubic_coeff_a", -0.75)) if is_cubic else np.maximum(1 - distance, 0)
    indices = np.clip(taps, 0, axis.inputs - 1)
    if call.get("exclude_outside"):
        weights = weights * (indices == taps)
    totals = weights.sum(axis=0)
    return indices, (weights / np.where(totals, totals, 1)).astype(dtype)
