"""Resize and Upsample, one axis at a time, and AffineGrid. Their tables are worked out when binding."""

import functools

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply, maximum, minimum
from tercet.graph.nodes import attributes_of, dtype_of
from tercet.ops import resize_tables as tables
from tercet.ops.definition import Call, LayoutRole, integers, operator
from tercet.ops.gathers import GATHERS, take
from tercet.ops.masks import choose_into
from tercet.ops.resize_tables import ResizedAxis
from tercet.ops.trace import Trace, leading_order
from tercet.tensor import Tensor

# A wider filter takes several passes, so that its width does not make a new kernel.
TAPS_PER_PASS = 4


def _along(table: np.ndarray, axis: int, rank: int) -> Tensor:
    """A constant whose last axis broadcasts along `axis` of a tensor of this rank."""
    return Tensor.constant(table.reshape(table.shape + (1,) * (rank - 1 - axis)))


def _cheapest_order(axes: list[ResizedAxis]) -> list[int]:
    """Shrink first and grow last, and gather along inner axes, which is slow, while the tensor is small."""
    changed = [index for index, axis in enumerate(axes) if not axis.is_unchanged]
    growing = [index for index in changed if axes[index].outputs > axes[index].inputs]
    return [index for index in changed if index not in growing] + growing[::-1]


def _nearest(trace: Trace, call: Call, x: Tensor, axes: list[ResizedAxis]) -> Tensor:
    repeats = [1] * x.rank
    for axis in _cheapest_order(axes):
        chosen = tables.nearest_inputs(call, axes[axis])
        steps, times = np.unique(np.diff(chosen)), len(chosen) // x.shape[axis]
        if np.array_equal(chosen, np.arange(x.shape[axis]).repeat(times)):
            repeats[axis] = times
        elif len(steps) <= 1:
            x = x.slice(axis, int(chosen[0]), len(chosen), int(steps.sum()))
        else:
            x = take(trace, x, Tensor.constant(chosen), axis)
    if max(repeats) == 1:
        return x
    y = Tensor.empty([axis.outputs for axis in axes], x.dtype)
    interleaved = [extent for pair in zip(x.shape, repeats) for extent in pair]
    source = x.view(interleaved, [step for stride in x.strides for step in (stride, 0)])
    trace.copy(source, trace.reshape(y, interleaved))
    return y


def _weighted_sum(*terms: Term) -> Term:
    """Pairs of a weight and a value, and then perhaps a sum so far."""
    products = [weight * value.cast(weight.dtype) for weight, value in zip(terms[::2], terms[1::2])]
    return functools.reduce(Term.__add__, [*products, *terms[2 * len(products) :]])


def _filter_axis(trace: Trace, x: Tensor, axis: int, indices: np.ndarray, weights: np.ndarray) -> Tensor:
    samples, factors = take(trace, x, Tensor.constant(indices), axis), _along(weights, axis, x.rank)
    total: list[Tensor] = []
    for first in range(0, len(indices), TAPS_PER_PASS):
        taps = range(first, min(first + TAPS_PER_PASS, len(indices)))
        pairs = [part for tap in taps for part in (factors.select(0, tap), samples.select(axis, tap))]
        total = [trace.map_into(Tensor.empty(pairs[1].shape, weights.dtype), _weighted_sum, *pairs, *total)]
    return total[0]


def _stored_as(value: Term, dtype: np.dtype) -> Term:
    """Integers round to the nearest, and saturate where a cubic overshoots."""
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        # The largest 64-bit integers are not floats, and would round up out of range.
        highest = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
        value = minimum(maximum(apply("rint", value), limits.min), highest)
    return value.cast(dtype)


def _interpolate(trace: Trace, call: Call, x: Tensor, axes: list[ResizedAxis]) -> Tensor:
    if not (changed := _cheapest_order(axes)):
        return x
    result = y = Tensor.empty([axis.outputs for axis in axes], x.dtype)
    if x.dtype.kind == "c":
        x, y = x.components(), y.components()
    is_narrow = x.dtype.itemsize <= 2 or x.dtype == dtypes.FLOAT32
    wide = dtypes.FLOAT32 if is_narrow else dtypes.FLOAT64
    for axis in changed:
        x = _filter_axis(trace, x, axis, *tables.weighted_inputs(call, axes[axis], wide))
    if result.dtype == wide:
        return x
    trace.map_into(y, lambda value: _stored_as(value, y.dtype), x)
    return result


def _extrapolate(trace: Trace, call: Call, x: Tensor, axes: list[ResizedAxis]) -> Tensor:
    for index in _cheapest_order(axes):
        places = tables.coordinates(call, axes[index])
        is_inside = (places >= 0) & (places <= axes[index].inputs - 1)
        if not is_inside.all():
            # Position 0 of the table of strings is the empty one.
            value = 0 if call.input_types[0] == dtypes.STRING else call["extrapolation_value"]
            outside = Tensor.constant(np.array(value).astype(x.dtype))
            tested = [_along(is_inside, index, x.rank)]
            x = choose_into(trace, Tensor.empty(x.shape, x.dtype), lambda inside: inside, tested, x, outside)
    return x


def _refuses_blending(node: ir.Node) -> str | None:
    dtype, mode = dtype_of(node.outputs[0]), attributes_of(node)["mode"]
    if mode != "nearest" and dtype in (dtypes.STRING, dtypes.BOOL):
        return f"mode {mode!r} has no meaning for {dtypes.name_of(dtype)}"
    return None


@operator(
    "Resize",
    "Upsample",
    since=7,
    layout_role=LayoutRole.GROWS,
    deciding_inputs=(1, 2, 3),
    needs=GATHERS,
    refuses=_refuses_blending,
)
def resize(trace: Trace, call: Call, x: Tensor, *geometry: Tensor | None) -> Tensor:
    names = ("roi", "scales", "sizes") if call.version >= 11 else ("scales",)
    given: dict[str, list] = {"roi": [], "scales": list(call.get("scales", ())), "sizes": []}
    given.update(
        (name, tensor.array().reshape(-1).tolist()) for name, tensor in zip(names, geometry) if tensor
    )
    mode = call.choice("mode", "nearest", "linear", "cubic")
    axes = tables.resized_axes(call, x.shape, **given)
    empty = Tensor.empty([axis.outputs for axis in axes], x.dtype)
    if not empty.size:
        return empty
    # The work is done with the axes in memory order, so the result lies as the input does.
    order = leading_order([x], x.rank, call.layout) or x.order
    x, axes = x.permute(order), [axes[axis] for axis in order]
    y = (_nearest if mode == "nearest" else _interpolate)(trace, call, x, axes)
    if tables.transformation_of(call) == "tf_crop_and_resize":
        y = _extrapolate(trace, call, y, axes)
    return y.permute([order.index(axis) for axis in range(x.rank)])


@operator("AffineGrid", deciding_inputs=(1,))
def affine_grid(trace: Trace, call: Call, theta: Tensor, size: Tensor) -> Tensor:
    require(size.size in (4, 5), "size must be [N, C, H, W] or [N, C, D, H, W]")
    images, _, *extents = integers(size)
    rank, wide = len(extents), dtypes.computed_as(theta.dtype)
    require(theta.shape == (images, rank, rank + 1), f"theta must have shape {[images, rank, rank + 1]}")
    y = Tensor.empty((images, *extents, rank), theta.dtype)
    if not y.size:
        return y
    matrices, pairs = trace.reshape(theta, (images, *(1,) * rank, rank, rank + 1)), []
    for column, extent in enumerate(reversed(extents)):
        centres = np.linspace(-1, 1, extent) * (1 if call["align_corners"] else (extent - 1) / extent)
        pairs += [_along(centres.astype(wide), rank - column, y.rank), matrices.select(y.rank, column)]
    shift = matrices.select(y.rank, rank)
    return trace.map_into(
        y, lambda t, *terms: _weighted_sum(*terms, t.cast(wide)).cast(y.dtype), shift, *pairs
    )
