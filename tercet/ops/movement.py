"""Operators that copy elements to new places."""

import numpy as np

from tercet.dtypes import INT64
from tercet.errors import require
from tercet.ops.definition import Call, LayoutRole, axes_of, axis_of, integers, operator
from tercet.ops.trace import Trace, leading_order
from tercet.tensor import Tensor


def _with_extent(x: Tensor, axis: int, extent: int) -> tuple[int, ...]:
    return (*x.shape[:axis], extent, *x.shape[axis + 1 :])


@operator("Concat", since=4, layout_role=LayoutRole.GROWS)
def concat(trace: Trace, call: Call, *parts: Tensor) -> Tensor:
    axis = axis_of(call["axis"], parts[0].rank)
    require(len({part.rank for part in parts}) == 1, "the inputs must have the same rank")
    # An input that adds nothing may have any other extents: exporters start lists and caches with such.
    parts = tuple(part for part in parts if part.shape[axis]) or parts[:1]
    first = parts[0]
    agree = all(_with_extent(part, axis, 0) == _with_extent(first, axis, 0) for part in parts)
    require(agree, f"the inputs may differ only along axis {axis}")
    shape = _with_extent(first, axis, sum(part.shape[axis] for part in parts))
    y = Tensor.empty(shape, first.dtype, leading_order(parts, first.rank, call.layout))
    start = 0
    for part in parts:
        trace.copy(part, y.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return y


@operator("Tile", since=6, layout_role=LayoutRole.GROWS, deciding_inputs=(1,))
def tile(trace: Trace, call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    counts = integers(repeats)
    require(len(counts) == x.rank and min(counts, default=0) >= 0, f"repeats {counts} do not suit the input")
    shape = [count * extent for count, extent in zip(counts, x.shape)]
    y = Tensor.empty(shape, x.dtype, leading_order([x], x.rank, call.layout))
    interleaved = [extent for pair in zip(counts, x.shape) for extent in pair]
    source = x.view(interleaved, [step for stride in x.strides for step in (0, stride)])
    trace.copy(source, trace.reshape(y, interleaved))
    return y


@operator("Pad", since=2, layout_role=LayoutRole.GROWS, deciding_inputs=(1, 3))
def pad(
    trace: Trace,
    call: Call,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    mode = call.choice("mode", "constant", "edge", "reflect", "wrap")
    amounts = integers(pads) if pads else call["pads"]
    padded = axes_of(integers(axes), x.rank) if axes else range(x.rank)
    require(len(amounts) == 2 * len(padded), f"pads {list(amounts)} must have two values for each axis")
    require(value is None or value.size <= 1, "constant_value must be a scalar")
    before, shape, order = [0] * x.rank, list(x.shape), leading_order([x], x.rank, call.layout)
    for axis, begin, end in zip(padded, amounts, amounts[len(padded) :]):
        shape[axis] += begin + end
        before[axis] = min(max(begin, 0), max(shape[axis], 0))
        x = x.slice(axis, max(-begin, 0), max(x.shape[axis] + min(begin, 0) + min(end, 0), 0))
    y = Tensor.empty(shape, x.dtype, order)
    if not y.size:
        return y
    inner = y
    for axis in range(x.rank):
        inner = inner.slice(axis, before[axis], x.shape[axis])
    trace.copy(x, inner)
    for axis in reversed(range(x.rank)):
        # Earlier axes are not padded yet; later ones are, and their padding is extended with the rest.
        band = y
        for earlier in range(axis):
            band = band.slice(earlier, before[earlier], x.shape[earlier])
        extent, after = x.shape[axis], shape[axis] - before[axis] - x.shape[axis]
        sides = [(band, after), (band.slice(axis, shape[axis] - 1, shape[axis], -1), before[axis])]
        if mode == "constant" and after == before[axis]:
            # Equal margins are one view, and so one pass.
            gap = (after + extent) * band.strides[axis]
            both = band.view((*band.shape, 2), (*band.strides, -gap))
            sides = [(both, after)]
        for side, count in sides:
            end = shape[axis] - count
            if mode != "constant":
                _extend(trace, mode, side, axis, end, extent)
            elif value and value.size:
                trace.copy(value.view((), ()), side.slice(axis, end, count))
            else:
                trace.fill(side.slice(axis, end, count), call.get("value", 0))
    return y


def _extend(trace: Trace, mode: str, band: Tensor, axis: int, end: int, extent: int) -> None:
    """Fill `band` from `end` on, by continuing the `extent` elements before it."""
    total = band.shape[axis]
    require(extent or end == total, f"an empty axis cannot be padded in {mode} mode")
    if end < total and (mode == "edge" or extent == 1):
        trace.copy(band.slice(axis, end - 1, 1), band.slice(axis, end, total - end))
        return
    start = end - extent
    while end < total:
        # What is filled stays a whole number of periods, so each pass can double it.
        count = min(total - end, end - start - (mode == "reflect"))
        source = band.slice(axis, end - 2, count, -1) if mode == "reflect" else band.slice(axis, start, count)
        trace.copy(source, band.slice(axis, end, count))
        end += count


@operator("CenterCropPad", layout_role=LayoutRole.GROWS, deciding_inputs=(1,))
def center_crop_pad(trace: Trace, call: Call, x: Tensor, target: Tensor) -> Tensor:
    axes, sizes = axes_of(call.get("axes") or range(x.rank), x.rank), integers(target)
    require(len(sizes) == len(axes), f"shape {sizes} must have {len(axes)} values")
    require(min(sizes, default=0) >= 0, f"shape {sizes} has a negative dimension")
    amounts = np.zeros((2, x.rank), INT64)
    for axis, size in zip(axes, sizes):
        growth = size - x.shape[axis]
        begin = growth // 2 if growth > 0 else -(-growth // 2)
        amounts[:, axis] = begin, growth - begin
    return pad(trace, call, x, Tensor.constant(amounts))
