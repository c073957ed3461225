"""Scatter: chooses how to deal with positions that meet.

They cannot: plain stores. Few can, or the other axes fill the GPU: one thread walks them in order.
Otherwise the last is elected, or a reduction uses atomics, or it sorts where the order must be fixed.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpu_ep.schedules.context import Context
from gpu_ep.schedules.map import copy, fill
from gpu_ep.schedules.scatter_positions import DEPTH, Positions, integer_for
from gpu_ep.schedules.scatter_sorted import in_sorted_order
from gpu_ep.steps import SECTOR_BYTES, THREADS, WARP, Divisor, Kernel, Launch, Memset, Step, ceil_div
from tercet import dtypes
from tercet.primitives import IndexedAxis, Scatter
from tercet.tensor import Tensor, collapse

# A walk this short beats further launches. A longer one needs this many threads for each SM.
SHORT_WALK, WALKERS_PER_SM = 16, 512
# Below this many elements, launches cost more than memory traffic does.
SMALL = 1 << 12
# From this many single elements on, it pays to hope that no index repeats.
OPTIMISTIC_ELEMENTS = 1 << 17
# Clearing a table whole is cheaper than clearing indexed slots, up to this many words for each index.
DENSE_WORDS = 8
# Launches that will probably have nothing to do get only this many blocks for each SM.
GATED_BLOCKS_PER_SM = 8
# Each copy of a contended y should receive this many updates for each element, and all should stay in L2.
UPDATES_PER_COPY, MAX_COPIES, COPIED_ELEMENTS = 32, 256, 1 << 18
# Bytes have no atomics. They are widened, unless y is this many times larger than the updates.
WIDENED_SHARE = 16


class Copies(NamedTuple):
    """Thread t uses copy (t // row) & mask."""

    row: Divisor
    mask: int
    pitch: int


def can_fuse(scatter: Scatter) -> bool:
    """An operand that lies across the updates is better read in a map's tiles."""
    _, strides = collapse(scatter.operands[0].shape, *(operand.strides for operand in scatter.operands))
    return all(abs(stride) <= 1 for each in strides for stride in each[-1:])


def schedule(scatter: Scatter, context: Context) -> list[Step]:
    zeros = fill(scatter.y.whole_buffer(), 0, context) if scatter.ravelled else []
    return zeros + _updates(scatter, context)


def _updates(scatter: Scatter, context: Context) -> list[Step]:
    reduction: str = scatter.reduction
    dtype, lanes = scatter.y.dtype, None
    if dtype.kind == "c":
        scatter, reduction, lanes = _as_pairs(scatter), "complex_mul", 2
    ranked = Positions.of(scatter, context.status(scatter))
    positions = ranked.unranked()
    packed = positions.packed(lanes)
    if scatter.unique or positions.collisions == 1 or (reduction == "none" and context.assume_unique_indices):
        return [_write(packed, reduction)]
    is_ordered = dtype.kind == "c" or (
        context.deterministic and dtype.kind == "f" and reduction in ("add", "mul")
    )
    is_native = reduction in ("add", "min", "max") and dtype.itemsize >= 4 and not is_ordered
    if not is_native and _suits_walk(packed, context):
        return [_walk(ranked.packed(lanes), reduction)]
    if reduction == "none":
        return _last_wins(ranked, context)
    if is_ordered or (
        dtype.itemsize == 1 and scatter.y.whole_buffer().size > WIDENED_SHARE * positions.count
    ):
        return in_sorted_order(packed, reduction, context)
    return _with_atomics(positions, scatter, context)


def _as_pairs(scatter: Scatter) -> Scatter:
    y, indices = scatter.y.components(), scatter.indices
    indices = indices.unsqueeze(y.rank - 1).broadcast_to((*y.shape, indices.shape[-1]))
    axes = tuple(IndexedAxis(extent, 2 * stride) for extent, stride in scatter.axes)
    return replace(scatter, axes=axes, indices=indices, updates=scatter.updates.components(), y=y)


def _has_whole_sectors(positions: Positions) -> bool:
    """Whether threads can keep to a column, and warps still read full sectors."""
    return positions.row * positions.lanes * positions.updates.dtype.itemsize % SECTOR_BYTES == 0


def _write(
    positions: Positions,
    reduction: str,
    winners: Tensor | None = None,
    gate: Tensor | None = None,
    **sweep: int,
) -> Launch:
    kernel = Kernel.of("scatter", "write", reduction=reduction, lanes=positions.lanes, depth=DEPTH)
    return positions.launch(kernel, positions.source, positions.y, winners, gate, **sweep)


def _suits_walk(positions: Positions, context: Context) -> bool:
    is_short = positions.collisions <= SHORT_WALK
    fills_gpu = positions.count // positions.collisions >= WALKERS_PER_SM * context.sm_count
    coalesces = _has_whole_sectors(positions)
    return (is_short and positions.count <= SMALL) or (coalesces and (is_short or fills_gpu))


def _walk(positions: Positions, reduction: str) -> Launch:
    """With the colliding axes outermost, a thread that strides over all the others meets only itself."""
    walk = positions.along(sorted(positions.axes, key=lambda axis: -axis.rank)).unranked()
    return _write(
        walk, reduction, step=walk.count // walk.collisions, rounds=ceil_div(walk.collisions, DEPTH)
    )


def _last_wins(positions: Positions, context: Context) -> list[Step]:
    indexed, slots = positions.of_indices(), positions.slots
    winners = Tensor.empty((slots,), integer_for(positions.collisions))
    steps: list[Step] = []
    gate, rounds = None, 1
    words = ceil_div(slots, WARP)
    may_be_distinct = OPTIMISTIC_ELEMENTS <= positions.count == indexed.count <= slots
    if may_be_distinct and words <= DENSE_WORDS * indexed.count:
        marks, kernel = (
            Tensor.empty((words + 1,), np.dtype(np.uint32)),
            Kernel.of("scatter", "write_first", depth=DEPTH),
        )
        gate, flat = marks.slice(0, words, 1), positions.unranked()
        steps += [Memset(marks), flat.launch(kernel, flat.source, flat.y, marks, gate)]
        rounds = ceil_div(positions.count, GATED_BLOCKS_PER_SM * context.sm_count * THREADS * DEPTH)

    def elect(clears: bool) -> Launch:
        kernel = Kernel.of("scatter", "elect", clears=clears, rank_type=winners.dtype, depth=DEPTH)
        return indexed.launch(kernel, winners, gate, rounds=rounds)

    clear = Memset(winners) if gate is None and slots <= DENSE_WORDS * indexed.count else elect(clears=True)
    return [
        *steps,
        clear,
        elect(clears=False),
        _write(positions.packed(), "none", winners, gate, rounds=rounds),
    ]


def _with_atomics(positions: Positions, scatter: Scatter, context: Context) -> list[Step]:
    whole, reduction = positions.y.whole_buffer(), scatter.reduction
    if whole.dtype.itemsize == 1:
        wide = Tensor.empty(whole.shape, dtypes.INT32)
        steps = _with_atomics(_redirected(positions, wide), scatter, context)
        return [*copy(whole, wide, context), *steps, *copy(wide, whole, context)]
    most = min(positions.count // (UPDATES_PER_COPY * whole.size), COPIED_ELEMENTS // whole.size, MAX_COPIES)
    if most < 2 or positions.count <= SMALL:
        return [_accumulate(positions, reduction)]
    # Atomics on one address take turns. Spread them over copies of y, which a second scatter then combines.
    copies = Tensor.empty((1 << (most.bit_length() - 1), whole.size), whole.dtype)
    places = whole.broadcast_to(copies.shape)
    merge = Scatter(scatter.node, reduction, (), places.unsqueeze(2).slice(2, 0, 0), copies, places)
    return [
        *fill(copies, _identity(reduction, whole.dtype), context),
        _accumulate(_redirected(positions, copies), reduction, copies.shape[0], whole.size),
        _accumulate(Positions.of(merge, positions.status).unranked(), reduction),
    ]


def _redirected(positions: Positions, other: Tensor) -> Positions:
    return replace(positions, y=replace(positions.y, buffer=other.buffer, dtype=other.dtype))


def _identity(reduction: str, dtype: np.dtype) -> float:
    highest = math.inf if dtype in dtypes.FLOATS else int(np.iinfo(dtype).max)
    return {"add": 0, "mul": 1, "min": highest, "max": dtypes.lowest(dtype)}[reduction]


def _accumulate(positions: Positions, reduction: str, copies: int = 1, pitch: int = 0) -> Launch:
    row, dtype = positions.row, positions.y.dtype
    kernel = Kernel.of(
        "scatter_atomic", "accumulate", reduction=reduction, dtype=dtype, by_warp=row == 1, depth=DEPTH
    )
    step = row if _has_whole_sectors(positions) else THREADS
    spread = Copies(Divisor(row), copies - 1, pitch)
    return positions.launch(kernel, positions.source, positions.y, spread, step=step)
