"""Operators that read an image at fractional positions."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import dtypes, primitives
from tercet.errors import require
from tercet.formula import Term, maximum, minimum, where
from tercet.graph.nodes import attributes_of, dtype_of
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace
from tercet.tensor import Tensor, order_of

_MODES: dict[str, Any] = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}


@operator("RoiAlign", layout_role=LayoutRole.SENSITIVE)
def roi_align(trace: Trace, call: Call, x: Tensor, rois: Tensor, batch: Tensor) -> Tensor:
    require(x.rank == 4, "X must have 4 axes")
    require(rois.rank == 2 and rois.shape[1] == 4, "rois must have shape [count, 4]")
    require(batch.shape == rois.shape[:1], "batch_indices needs one value for each box")
    extents, ratio, layout = (
        (call["output_height"], call["output_width"]),
        call["sampling_ratio"],
        call.layout,
    )
    require(min(extents) > 0, "output_height and output_width must be positive")
    limit = primitives.RoiAlign.MAX_SAMPLES
    # PyTorch writes -1 for adaptive sampling.
    require(ratio <= limit, f"sampling_ratio can be at most {limit}")
    # Version 10 has no such attribute, and no half-pixel shift.
    half_pixel = (
        call.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel"
    )
    order = order_of(layout, 4)
    y = Tensor.empty((rois.shape[0], x.shape[1], *extents), x.dtype, order)
    require(x.size or not y.size, "X is empty, so every box is out of range")
    settings = (
        call.choice("mode", "avg", "max"),
        layout or "NCHW",
        half_pixel,
        max(ratio, 0),
        call["spatial_scale"],
    )
    tensors = (trace.dense(x, order), trace.dense(rois), trace.dense(batch), y)
    trace.emit(primitives.RoiAlign(call.label, *settings, *tensors))
    return y


def _refuses_blending(node: ir.Node) -> str | None:
    blends = dtype_of(node.outputs[0]) == dtypes.STRING and attributes_of(node)["mode"] != "nearest"
    return "strings can only be sampled in nearest mode" if blends else None


@operator("GridSample", layout_role=LayoutRole.SENSITIVE, refuses=_refuses_blending)
def grid_sample(trace: Trace, call: Call, x: Tensor, grid: Tensor) -> Tensor:
    require(x.rank in (4, 5), "X must have 4 or 5 axes")
    is_valid = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.rank - 2)
    require(is_valid, f"grid must have X's rank and batch, and {x.rank - 2} coordinates on its last axis")
    mode, padding = (
        _MODES[call.choice("mode", *_MODES)],
        call.choice("padding_mode", "zeros", "border", "reflection"),
    )
    layout, order = call.layout or "NCHW", order_of(call.layout, x.rank)
    shape = (*x.shape[:2], *grid.shape[1:-1])
    require(x.size or not math.prod(shape), "X is empty, so there is nothing to sample")

    def sample(source: Tensor) -> Tensor:
        y = Tensor.empty(shape, source.dtype, order)
        image, result = trace.dense(source, order), y
        if mode == "nearest":
            image, result = image.as_bits(), result.as_bits()
        settings = (mode, padding, bool(call["align_corners"]), layout)
        trace.emit(primitives.GridSample(call.label, *settings, image, trace.dense(grid), result))
        return y

    if x.dtype.kind == "c":
        y = Tensor.empty(shape, x.dtype, order)
        for part in (0, 1):
            trace.copy(sample(x.components().select(x.rank, part)), y.components().select(x.rank, part))
        return y
    if mode == "nearest" or x.dtype in dtypes.FLOATS:
        return sample(x)
    wide = dtypes.FLOAT32 if x.dtype.itemsize <= 2 else dtypes.FLOAT64
    blended = sample(trace.copy(x, Tensor.empty(x.shape, wide, order)))
    return trace.map(lambda term: _to_integer(term, x.dtype), blended, dtype=x.dtype)


def _to_integer(value: Term, dtype: np.dtype) -> Term:
    """Truncates. Cubic weights overshoot, so it saturates too; NaN is 0."""
    if dtype != dtypes.BOOL:
        low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
        value = minimum(maximum(value, low), math.nextafter(high, 0) if dtype.itemsize == 8 else high)
    return where(value <= value, value, 0).cast(dtype)
