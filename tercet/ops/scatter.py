"""The scatter family. Each is one `Scatter` primitive, with different strides."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import require
from tercet.formula import Term, apply
from tercet.graph.nodes import attributes_of, dtype_of
from tercet.ops.definition import Call, LayoutRole, axis_of, integers, operator
from tercet.ops.trace import Trace
from tercet.ops.window import per_axis
from tercet.primitives import IndexedAxis, Scatter
from tercet.tensor import Shape, Tensor, order_of

_ON_BOOL = {"add": "max", "mul": "min"}
# By NumPy's kind: strings, complex numbers and bool.
_MEANINGLESS = {"O": ("add", "mul", "min", "max", "mean"), "c": ("min", "max", "mean"), "b": ("mean",)}

# Scatters updates into a copy of the data, with a reduction.
Combine = Callable[[Tensor, Tensor, Any], Tensor]


def _refuses_reduction(node: ir.Node) -> str | None:
    reduction, dtype = attributes_of(node).get("reduction", "none"), dtype_of(node.outputs[0])
    if reduction in _MEANINGLESS.get(dtype.kind, ()):
        return f"reduction {reduction!r} has no meaning for {dtypes.name_of(dtype)}"
    return None


def _reduce(trace: Trace, call: Call, combine: Combine, data: Tensor, updates: Tensor) -> Tensor:
    reduction = call.choice("reduction", "none", "add", "mul", "min", "max", "mean")
    if reduction == "mean":
        return _mean(trace, combine, data, updates)
    y = combine(data, updates, _ON_BOOL.get(reduction, reduction) if data.dtype == dtypes.BOOL else reduction)
    return y if y.dtype == data.dtype else trace.copy(y, Tensor.empty(y.shape, data.dtype, y.order))


def _mean(trace: Trace, combine: Combine, data: Tensor, updates: Tensor) -> Tensor:
    """The data counts as one of the values. Integers round down."""
    one, wide = Tensor.constant(np.array(1, dtypes.INT64)), dtypes.INT64
    counts = combine(one.broadcast_to(data.shape), one.broadcast_to(updates.shape), "add")
    if data.dtype in dtypes.FLOATS:
        sums = combine(data, updates, "add")
        return trace.map(lambda total, n: total / n.cast(sums.dtype), sums, counts, dtype=data.dtype)

    def sum_of(part: Callable[[Term], Term]) -> Tensor:
        return combine(trace.map(part, data, dtype=wide), trace.map(part, updates, dtype=wide), "add")

    def floor_div(a: Term, b: Term | int) -> Term:
        return (a - apply("mod", a, b)) / b

    if data.dtype.itemsize < 8:
        sums = sum_of(lambda x: x.cast(wide))
        return trace.map(
            lambda total, n: floor_div(total, n).cast(data.dtype), sums, counts, dtype=data.dtype
        )

    def divide(high: Term, low: Term, n: Term) -> Term:
        return (floor_div(high, n) * 2**32 + (apply("mod", high, n) * 2**32 + low) / n).cast(data.dtype)

    # 64-bit sums would overflow, so the halves are summed apart.
    high = sum_of(lambda x: floor_div(x, 2**32).cast(wide))
    low = sum_of(lambda x: apply("mod", x, 2**32).cast(wide))
    return trace.map(divide, high, low, counts, dtype=data.dtype)


def _start(trace: Trace, call: Call, data: Tensor, reduction: str = "none") -> Tensor:
    """The copy of the data that is scattered into. Sums and products of 16-bit floats are kept in float32."""
    dtype = dtypes.computed_as(data.dtype) if reduction in ("add", "mul") else data.dtype
    order = order_of(call.layout, data.rank) if call.layout else data.order
    return trace.copy(data, Tensor.empty(data.shape, dtype, order))


def _emit(trace: Trace, scatter: Scatter) -> None:
    """Emit it in the types that kernels take."""
    y, updates = scatter.y, scatter.updates
    require(
        not y.size or all(axis.extent for axis in scatter.axes), "an index is out of range for an empty axis"
    )
    if scatter.reduction == "none" or y.dtype == dtypes.BOOL:
        y, updates = y.as_bits(), updates.as_bits()
    elif y.dtype.kind == "c" and scatter.reduction == "add":
        y, updates = y.components(), updates.components()
    if y.rank > scatter.y.rank:
        indices = scatter.indices.unsqueeze(y.rank - 1).broadcast_to((*y.shape, scatter.indices.shape[-1]))
        axes = tuple(IndexedAxis(extent, 2 * stride) for extent, stride in scatter.axes)
        scatter = replace(scatter, indices=indices, axes=axes)
    trace.emit(replace(scatter, y=y, updates=updates))


def _without(strides: Shape, axis: int) -> Shape:
    return (*strides[:axis], 0, *strides[axis + 1 :])


@operator("Scatter", "ScatterElements", layout_role=LayoutRole.ANY_STRIDES, refuses=_refuses_reduction)
def scatter_elements(trace: Trace, call: Call, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = axis_of(call["axis"], data.rank)
    require(indices.rank == data.rank, "indices must have the rank of data")
    require(indices.shape == updates.shape, "indices and updates must have the same shape")
    fits = all(n <= limit for n, limit in zip(_without(indices.shape, axis), data.shape))
    require(fits, f"indices may be larger than data only along axis {axis}")
    spread, unique = indices.unsqueeze(data.rank), updates.shape[axis] == 1

    def combine(data: Tensor, updates: Tensor, reduction: Any) -> Tensor:
        y = _start(trace, call, data, reduction)
        axes = (IndexedAxis(y.shape[axis], y.strides[axis]),)
        places = y.view(updates.shape, _without(y.strides, axis))
        _emit(trace, Scatter(call.label, reduction, axes, spread, updates, places, unique=unique))
        return y

    return _reduce(trace, call, combine, data, updates)


def _are_distinct(indices: Tensor, extents: Shape) -> bool:
    count = math.prod(indices.shape[:-1])
    if count <= 1 or not indices.is_constant or 0 in extents or not extents:
        return count <= 1
    return len(np.unique(indices.array().reshape(count, -1) % extents, axis=0)) == count


@operator("ScatterND", layout_role=LayoutRole.ANY_STRIDES, refuses=_refuses_reduction)
def scatter_nd(trace: Trace, call: Call, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    require(
        indices.rank >= 1 and indices.shape[-1] <= data.rank, "an index has more parts than data has axes"
    )
    *leading, depth = indices.shape
    shape = (*leading, *data.shape[depth:])
    require(updates.shape == shape, f"updates must have shape {list(shape)}")
    strides = (*indices.strides[:-1], *(0,) * (data.rank - depth), indices.strides[-1])
    spread, unique = indices.view((*shape, depth), strides), _are_distinct(indices, data.shape[:depth])

    def combine(data: Tensor, updates: Tensor, reduction: Any) -> Tensor:
        y = _start(trace, call, data, reduction)
        axes = tuple(map(IndexedAxis, y.shape[:depth], y.strides[:depth]))
        places = y.view(shape, (0,) * len(leading) + y.strides[depth:])
        _emit(trace, Scatter(call.label, reduction, axes, spread, updates, places, unique=unique))
        return y

    return _reduce(trace, call, combine, data, updates)


@operator("TensorScatter", layout_role=LayoutRole.ANY_STRIDES)
def tensor_scatter(
    trace: Trace, call: Call, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis, mode = axis_of(call["axis"], cache.rank), call.choice("mode", "linear", "circular")
    require(axis != 0, "axis cannot be the batch axis")
    agrees = update.rank == cache.rank and _without(update.shape, axis) == _without(cache.shape, axis)
    require(agrees, f"update may differ from past_cache only along axis {axis}")
    capacity, length = cache.shape[axis], update.shape[axis]
    require(length <= capacity, "update is longer than past_cache")
    require(
        starts is None or starts.shape == cache.shape[:1], "write_indices needs one value for each sample"
    )
    y = _start(trace, call, cache)
    places = y.slice(axis, 0, length)
    if starts is None:
        trace.copy(update, places)
        return y
    # A start is in range if the whole update fits behind it.
    indices, extent = (
        starts.view(starts.shape + (1,) * (y.rank - 1), starts.strides + (0,) * (y.rank - 1)),
        capacity,
    )
    if mode == "linear":
        extent = capacity - length + 1
    else:
        steps = Tensor.constant(np.arange(length, dtype=np.int64).reshape([-1] + [1] * (y.rank - 1 - axis)))
        size = Tensor.constant(np.array(capacity, np.int64))
        indices = trace.map(lambda i, s, n: apply("mod", apply("mod", i, n) + s, n), indices, steps, size)
        places = places.view(places.shape, _without(y.strides, axis))
    indices, axes = (
        indices.broadcast_to(update.shape).unsqueeze(y.rank),
        (IndexedAxis(extent, y.strides[axis]),),
    )
    _emit(
        trace, Scatter(call.label, "none", axes, indices, update, places, negative_indices=False, unique=True)
    )
    return y


@operator("MaxUnpool", layout_role=LayoutRole.SENSITIVE, deciding_inputs=(2,))
def max_unpool(trace: Trace, call: Call, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    rank = x.rank - 2
    require(rank >= 1, "the input must have a batch axis, a channel axis and a spatial axis")
    require(indices.shape == x.shape, "the indices must have the shape of the input")
    kernel, strides = per_axis(call, "kernel_shape", rank, 1), per_axis(call, "strides", rank, 1)
    pads = per_axis(call, "pads", 2 * rank, 0)
    extents = [(x.shape[2 + a] - 1) * strides[a] + kernel[a] - pads[a] - pads[rank + a] for a in range(rank)]
    wanted = integers(shape) if shape else [*x.shape[:2], *extents]
    is_valid = len(wanted) == x.rank and tuple(wanted[:2]) == x.shape[:2]
    require(is_valid, f"output_shape {wanted} must have the input's rank, batch and channels")
    y = Tensor.empty(wanted, x.dtype, order_of(call.layout, x.rank))
    if not x.size:
        return trace.fill(y)
    extents, steps = [*y.shape[:2], math.prod(y.shape[2:])], [*y.strides[:2], y.strides[-1]]
    axes, places = tuple(map(IndexedAxis, extents, steps)), y.view(x.shape, (0,) * x.rank)
    indices = indices.unsqueeze(x.rank)
    _emit(trace, Scatter(call.label, "none", axes, indices, x, places, ravelled=True, negative_indices=False))
    return y
