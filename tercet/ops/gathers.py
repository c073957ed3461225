"""Operators that read elements at positions held in another tensor. Each ends in the `Gather` primitive."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tercet import primitives
from tercet.dtypes import INT64
from tercet.errors import require
from tercet.formula import Term, where
from tercet.ops.definition import Call, LayoutRole, axis_of, integers, operator
from tercet.ops.trace import Trace
from tercet.tensor import Order, Shape, Tensor

GATHERS = (primitives.Gather,)


def counting(count: int, step: int = 1, trailing_axes: int = 0) -> Tensor:
    """The constant 0, step, 2 * step and so on, followed by axes of extent 1."""
    return Tensor.constant((np.arange(count, dtype=INT64) * step).reshape(count, *(1,) * trailing_axes))


def take(trace: Trace, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """As NumPy's `take`, into a new row-major tensor. The kernel checks each index."""
    extent = x.shape[axis]
    y = Tensor.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    require(extent or not y.size, "every index is out of range for an axis of size 0")
    source = trace.dense(x).as_bits()
    outer, inner = math.prod(x.shape[:axis]), math.prod(source.shape[axis + 1 :])
    source = trace.reshape(source, (outer, extent, inner))
    flat = trace.dense(trace.reshape(indices, (indices.size,)))
    target = trace.reshape(y.as_bits(), (outer, indices.size, inner))
    trace.emit(primitives.Gather(trace.node, source, flat, target))
    return y


def checked(trace: Trace, indices: Tensor, extent: int, step: int = 1) -> Tensor:
    """Indices as int64, counted from the start and times `step`. Looking them up is what checks them."""
    return take(trace, counting(extent, step), indices)


def _take_points(trace: Trace, x: Tensor, coordinates: Sequence[Tensor | Shape], shape: Shape) -> Tensor:
    """x[coordinates], for a coordinate on each leading axis of x, broadcast to `shape`.

    A shape in place of indices stands for 0, 1, 2 and so on along its first axis.
    """
    leading, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    if not math.prod(shape):
        return Tensor.empty((*shape, *rest), x.dtype)
    offsets = []
    for axis, coordinate in enumerate(coordinates):
        step = math.prod(leading[axis + 1 :])
        if isinstance(coordinate, Tensor):
            offsets.append(checked(trace, coordinate, leading[axis], step))
        elif coordinate[0] > 1:
            offsets.append(counting(coordinate[0], step, len(coordinate) - 1))
    rows = functools.reduce(lambda a, b: trace.map(Term.__add__, a, b), offsets or [counting(1).view((), ())])
    return take(trace, trace.reshape(x, (math.prod(leading), *rest)), rows.broadcast_to(shape))


def gathered_order(order: Order, axis: int, index_rank: int) -> Order:
    """The axes of the indices take the place of the one that they index."""
    added = index_rank - 1
    groups = (
        range(axis, axis + index_rank) if old == axis else [old + added * (old > axis)] for old in order
    )
    return tuple(new for group in groups for new in group)


@operator("Gather", needs=GATHERS, layout_role=LayoutRole.GATHERS)
def gather(trace: Trace, call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call["axis"], x.rank)
    if not (indices.is_constant and indices.size == 1):
        # The work is done with the axes in memory order, so the result lies as the input does.
        order = tuple(range(x.rank)) if x.is_constant else x.order
        y = take(trace, x.permute(order), indices, order.index(axis))
        placed = gathered_order(order, axis, indices.rank)
        return y.permute([placed.index(other) for other in range(y.rank)])
    (index,), extent = integers(indices), x.shape[axis]
    require(-extent <= index < extent, f"index {index} is out of range for an axis of size {extent}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return trace.reshape(x.select(axis, index % extent), shape)


@operator("GatherElements", needs=GATHERS)
def gather_elements(trace: Trace, call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call["axis"], x.rank)
    require(indices.rank == x.rank, "indices must have the rank of data")
    fits = all(other == axis or indices.shape[other] <= x.shape[other] for other in range(x.rank))
    require(fits, f"indices may be larger than data only along axis {axis}")
    # An index that is expanded over the last axes, as PyTorch's are, moves whole rows.
    last, shared = x.rank, indices
    while last > axis + 1 and indices.size and indices.shape[last - 1] == x.shape[last - 1]:
        if indices.strides[last - 1] and indices.shape[last - 1] > 1:
            break
        last -= 1
        shared = shared.select(last, 0)
    coordinates = [shared if other == axis else shared.shape[other:] for other in range(last)]
    return _take_points(trace, x, coordinates, shared.shape)


@operator("GatherND", needs=GATHERS)
def gather_nd(trace: Trace, call: Call, x: Tensor, indices: Tensor) -> Tensor:
    batch = call.get("batch_dims", 0)
    require(0 <= batch < min(x.rank, indices.rank), f"batch_dims {batch} must be less than both ranks")
    require(indices.shape[:batch] == x.shape[:batch], "data and indices differ in their batch axes")
    shape, parts = indices.shape[:-1], indices.shape[-1]
    require(parts <= x.rank - batch, "an index has more parts than data has axes")
    given = [indices.select(len(shape), part) for part in range(parts)]
    if not batch and parts == 1:
        return take(trace, x, given[0])
    return _take_points(trace, x, [*(shape[axis:] for axis in range(batch)), *given], shape)


def from_start(trace: Trace, indices: Tensor, extent: int) -> Tensor:
    """Indices as int64. A negative one must not count from the end, so it is moved out of reach."""
    limit = Tensor.constant(np.array(extent, INT64))
    return trace.map(
        lambda n, size: where(n < 0, n.cast(INT64) - size, n.cast(INT64)), indices, limit, dtype=INT64
    )


def checked_lengths(trace: Trace, lengths: Tensor, steps: int) -> Tensor:
    """Sequence lengths as int64. One outside [0, steps] is an error."""
    return checked(trace, from_start(trace, lengths, steps + 1), steps + 1)


@operator("ReverseSequence", needs=GATHERS)
def reverse_sequence(trace: Trace, call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = call["time_axis"], call["batch_axis"]
    require({time, batch} == {0, 1}, "time_axis and batch_axis must be 0 and 1, in either order")
    require(x.rank >= 2, "the input needs a time axis and a batch axis")
    require(lengths.shape == (x.shape[batch],), f"sequence_lens must have shape [{x.shape[batch]}]")
    ends = checked_lengths(trace, lengths, x.shape[time]).unsqueeze(time)
    steps = counting(x.shape[time]).unsqueeze(batch)
    sources = trace.map(lambda t, end: where(t < end, end - 1 - t, t), steps, ends)
    coordinates = [sources if axis == time else x.shape[axis:2] for axis in range(2)]
    return _take_points(trace, x, coordinates, x.shape[:2])
