"""Sampling rows: opset, type, image shape, output extents, and whatever is not the default."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from tercet.dtypes import FLOATS
from tercet.parity.case import Case
from tercet.parity.cases.types import BF16, BOOL, C64, C128, CLASSIC, F16, F32, F64, I16, I32, I64, U8
from tercet.parity.inputs import Fill, Input, Random, shape_label, values
from tercet.tensor import Shape

# inside: within the image. outside: across its edges and wholly off it.
# degenerate: without area, under a pixel, and inside out. wild: not finite, or vast.
Boxes = Literal["inside", "outside", "degenerate", "wild"]

# random: up to half an image beyond each edge. far: several images beyond, for repeated reflection.
# eighths, halves: multiples of that, which hit ties and edges, and are exact in every type.
# wild: eighths among NaN, infinities and numbers that overflow an integer.
Points = Literal["random", "far", "eighths", "halves", "wild"]

_LISTED_BOXES = {
    "degenerate": [(2, 3, 2, 3), (1.25, 2.25, 1.5, 2.5), (4.5, 4, 1, 1.25), (1, 4, 3.5, 1.25)],
    "wild": [(math.nan, 1, 3, 3), (1, 1, 3, math.inf), (1, 1, 1e20, 3), (1, 1, 4, 3)],
}


def _boxes(random: Random, kind: Boxes, count: int, width: float, height: float) -> Any:
    if kind in _LISTED_BOXES:
        return _LISTED_BOXES[kind]
    margin = 0.7 if kind == "outside" else 0
    corners = np.sort(random.uniform(-margin, 1 + margin, (count, 2, 2)), axis=1)
    if kind == "outside":
        corners[:2] = [[[-0.317, -0.419], [1.303, 1.211]], [[1.4, 1.5], [1.8, 1.9]]]
    return corners * (width, height)


def roi(
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    extents: Shape,
    boxes: Boxes = "inside",
    fill: Fill = "random",
    *,
    count: int = 4,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    scale = attributes.get("spatial_scale", 1)
    draw = partial(_boxes, kind=boxes, count=count, width=shape[3] / scale, height=shape[2] / scale)
    rois = Input(dtype, (count, 4), draw, f"{count}:{boxes}")
    batch = Input(I64, (count,), lambda random: random.integers(0, shape[0], count))
    attributes = {"output_height": extents[0], "output_width": extents[1], **attributes}
    return Case("RoiAlign", opset, (values(dtype, shape, fill), rois, batch), attributes, unaligned=unaligned)


def _points(random: Random, kind: Points, count: int, reflects: bool) -> np.ndarray:
    if kind == "random":
        return random.uniform(-1.5, 1.5, count)
    if kind == "far":
        return random.integers(-9 * 64, 9 * 64, count) / 64
    steps = 2 if kind == "halves" else 8
    points = random.integers(-3 * steps // 2, 3 * steps // 2 + 1, count) / steps
    if kind == "wild":
        # Where a huge coordinate lands after reflection depends on how it was rounded.
        wild = [math.nan, math.inf, -math.inf, *((1000.25, -777.5) if reflects else (5e9, -1e30))]
        points[random.permutation(count)[: 2 * len(wild)]] = 2 * wild
    return points


def grid(
    opset: int,
    dtype: np.dtype,
    shape: Shape,
    extents: Shape,
    mode: str,
    padding_mode: str,
    points: Points = "random",
    fill: Fill = "random",
    *,
    grid_type: np.dtype | None = None,
    unaligned: bool = False,
    **attributes: Any,
) -> Case:
    if grid_type is None:
        grid_type = dtype if dtype in FLOATS else F32
    grid_shape = (shape[0], *extents, len(extents))
    draw = partial(_points, kind=points, count=math.prod(grid_shape), reflects=padding_mode == "reflection")
    coordinates = Input(grid_type, grid_shape, draw, f"{grid_type.name}:{shape_label(extents)}:{points}")
    inputs = (values(dtype, shape, fill), coordinates)
    attributes = {"mode": mode, "padding_mode": padding_mode, **attributes}
    return Case("GridSample", opset, inputs, attributes, exact=mode == "nearest", unaligned=unaligned)


LEGACY: dict[str, Any] = {"coordinate_transformation_mode": "output_half_pixel"}

ROWS = [
    roi(10, F32, (2, 3, 8, 9), (2, 3), sampling_ratio=2),
    roi(10, F32, (2, 3, 8, 9), (3, 2), "outside", mode="max"),
    roi(16, F32, (2, 67, 6, 7), (2, 2), "outside", count=3, sampling_ratio=2, spatial_scale=0.25),
    roi(16, F32, (3, 2, 12, 20), (7, 7), "outside", spatial_scale=0.0625),
    roi(16, F32, (2, 16, 6, 7), (2, 3), unaligned=True),
    roi(16, F32, (2, 3, 6, 7), (2, 2), "degenerate"),
    roi(16, F32, (2, 3, 6, 7), (2, 2), "degenerate", sampling_ratio=2, **LEGACY),
    roi(16, F32, (2, 3, 6, 7), (2, 2), "degenerate", mode="max"),
    roi(16, F32, (2, 3, 6, 7), (2, 2), "wild"),
    roi(16, F32, (2, 3, 6, 7), (2, 2), "wild", sampling_ratio=2, **LEGACY),
    roi(16, F32, (2, 3, 9, 8), (3, 3), "outside", "nan", sampling_ratio=1),
    roi(16, F32, (1, 32, 9, 8), (2, 2), "inside", "nan", count=3, mode="max", sampling_ratio=1),
    roi(16, F32, (1, 5, 6, 7), (2, 2), "outside", "negative", mode="max", sampling_ratio=3, **LEGACY),
    roi(16, F32, (1, 1, 1, 1), (1, 1), "outside"),
    roi(16, F32, (2, 3, 6, 7), (2, 2), count=0),
    roi(16, F16, (2, 24, 6, 7), (2, 3), "outside", sampling_ratio=2),
    roi(22, BF16, (2, 8, 6, 7), (3, 2), mode="max", spatial_scale=0.5),
    roi(16, F64, (2, 5, 6, 7), (2, 3), "outside", spatial_scale=0.3, **LEGACY),
    # Every mode with every padding, on images. Opset 16 has other names for the modes.
    grid(16, F32, (2, 3, 5, 6), (4, 7), "bilinear", "zeros"),
    grid(22, F32, (1, 67, 5, 6), (3, 4), "linear", "zeros", fill="nan"),
    grid(22, F32, (1, 2, 5, 6), (2, 70), "linear", "zeros", "wild"),
    grid(22, F32, (2, 16, 5, 6), (3, 4), "linear", "zeros", align_corners=1, unaligned=True),
    grid(22, F32, (2, 3, 5, 6), (0, 4), "linear", "zeros"),
    grid(20, F32, (1, 32, 5, 6), (4, 5), "linear", "border", "wild", align_corners=1),
    grid(20, F32, (2, 3, 4, 7), (5, 6), "linear", "reflection", "far"),
    grid(20, F32, (2, 3, 1, 4), (5, 6), "linear", "reflection", "wild", align_corners=1),
    grid(16, F32, (2, 3, 5, 6), (4, 5), "bicubic", "zeros", align_corners=1),
    grid(20, F32, (1, 19, 4, 5), (5, 6), "cubic", "border"),
    grid(20, F32, (1, 3, 4, 5), (5, 6), "cubic", "border", "wild"),
    grid(20, F32, (1, 4, 2, 5), (5, 6), "cubic", "reflection", "far", align_corners=1),
    *(grid(16, dtype, (2, 3, 4, 6), (4, 5), "nearest", "zeros", "eighths") for dtype in CLASSIC),
    grid(20, F32, (1, 35, 5, 3), (4, 9), "nearest", "border", "wild", "special", align_corners=1),
    grid(20, F32, (2, 3, 4, 8), (6, 7), "nearest", "reflection", "wild"),
    # Every mode with every padding, on volumes.
    grid(20, F32, (2, 3, 3, 4, 5), (2, 3, 4), "linear", "zeros"),
    grid(20, F16, (1, 16, 3, 4, 5), (2, 3, 2), "linear", "border"),
    grid(20, F64, (1, 3, 3, 4, 2), (2, 3, 4), "linear", "reflection", "far", align_corners=1),
    grid(20, F32, (1, 2, 4, 3, 5), (2, 3, 4), "cubic", "zeros"),
    grid(20, F64, (1, 3, 3, 4, 5), (2, 2, 3), "cubic", "border", align_corners=1),
    grid(22, F32, (1, 4, 3, 4, 2), (2, 2, 3), "cubic", "reflection", "far"),
    grid(20, F32, (2, 3, 3, 5, 5), (3, 3, 4), "nearest", "zeros", "wild", align_corners=1),
    grid(22, BF16, (1, 8, 2, 4, 6), (2, 3, 4), "nearest", "border", "eighths"),
    grid(20, F64, (1, 3, 3, 4, 5), (2, 3, 4), "nearest", "reflection", "far", align_corners=1),
    # Blends of other types, and grids of another type than the image.
    grid(22, F16, (1, 24, 5, 6), (3, 4), "linear", "zeros", grid_type=F32),
    grid(22, BF16, (1, 5, 5, 6), (3, 4), "cubic", "reflection"),
    grid(22, F32, (1, 3, 5, 6), (3, 4), "linear", "border", grid_type=F64),
    grid(22, U8, (1, 3, 5, 6), (5, 6), "cubic", "border", "halves", "small"),
    grid(22, I16, (1, 3, 5, 6), (5, 6), "linear", "zeros", "wild", "small"),
    grid(22, I32, (1, 3, 5, 6), (3, 4), "linear", "border", "eighths", grid_type=F64),
    grid(22, BOOL, (1, 3, 5, 6), (3, 4), "linear", "zeros", "eighths"),
    grid(22, C64, (1, 3, 5, 6), (3, 4), "linear", "zeros"),
    grid(22, C128, (1, 3, 5, 6), (3, 4), "linear", "border", grid_type=F64),
]
