"""Reductions, and chains of them with maps. A team of threads shares out each row.

A row that fits its team's registers is read once. A longer one is read again for each reduction, and if such
rows are too few to fill the GPU they are cut into parts, with a launch for each reduction.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import THREADS, VECTOR_BYTES, WARP, Divisor, Fixed, Kernel, Launch, Step, View, ceil_div
from tercet.formula import Formula
from tercet.plan.rows import Reduction, Rows, as_rows, reduction_stage
from tercet.primitives import Reduce
from tercet.tensor import Tensor

# Packs of each operand that a thread has in flight at once.
TURNS = 4
LINE_BYTES = 128
# Keeps the totals of four reductions within a block's shared memory.
MAX_TOTAL_BYTES = 32
# Rows are always numbered by this many axes, so that a batch of 1 needs no kernel of its own.
ROW_RANK = 3
# Further launches do not pay until a thread would loop this often.
SPLIT_LOOPS = 4
# And it loops at most this often, which bounds the rounding error of its sum.
MAX_LOOPS = 256
BLOCKS_PER_SM = 4


class Chain(NamedTuple):
    """What is compiled in."""

    reductions: tuple[Reduction, ...]
    # Those of the results that have a value for each element, and of those with one for each row.
    elements: tuple[Formula, ...]
    summaries: tuple[Formula, ...]
    lanes: int
    # A pack's lanes are neighbouring rows, and not neighbours in one row.
    columns: bool


class Teams(NamedTuple):
    """Which rows a thread has, and which of their elements."""

    # Threads in a team, and the distance between two of them in the block. Both are powers of two.
    size: Divisor
    pitch: Divisor
    # The axes that number the teams, but for the outermost. The innermost is padded from `width` to whole pitches.
    extents: tuple[Divisor, ...]
    width: int
    count: int  # type: ignore[assignment]
    # The axes along a row, but for the outermost, and the row's length. Both count packs.
    row_extents: tuple[Divisor, ...]
    length: int
    parts: Divisor
    part_length: int


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def schedule(primitive: Rows | Reduce, context: Context) -> list[Step]:
    if isinstance(primitive, Reduce):
        seed = reduction_stage(primitive)
        assert seed is not None
        primitive = as_rows([seed[0]], seed[1], lambda buffer: True)
    tensors, rank, columns = _arranged([*primitive.operands, *primitive.results], primitive.row_rank)
    packed = rank - 1 if columns else tensors[0].rank - 1
    lanes = _lanes(tensors, packed, primitive.reductions)
    shape = [extent // lanes if axis == packed else extent for axis, extent in enumerate(tensors[0].shape)]
    pack_bytes = lanes * _leader(tensors).dtype.itemsize
    teams, threads = _teams(shape[:rank], shape[rank:], pack_bytes if columns else None, context)

    def view(tensor: Tensor) -> View:
        strides: list[int | Fixed] = [*tensor.strides[:rank], *(s or Fixed(0) for s in tensor.strides[rank:])]
        step = tensor.strides[packed]
        strides[packed] = Fixed(step * lanes) if step in (0, 1) else step
        return View(tensor, tuple(strides), Fixed(int(step != 0)))

    operands = tuple(map(view, tensors[: len(primitive.operands)]))
    results = list(zip(primitive.formulas, tensors[len(operands) :]))
    summaries = [(formula, y) for formula, y in results if not any(y.strides[rank:])]
    elements = [(formula, y) for formula, y in results if any(y.strides[rank:])]
    chain = Chain(
        primitive.reductions, tuple(f for f, _ in elements), tuple(f for f, _ in summaries), lanes, columns
    )
    targets = tuple(tuple(view(y) for _, y in group) for group in (elements, summaries))

    def launch(factory: str, chain: Chain, teams: Teams, *arguments: object) -> Launch:
        blocks = ceil_div(teams.count, threads // teams.size.value) * teams.parts.value
        return Launch(Kernel.of("rows", factory, chain=chain), (blocks,), (threads,), (teams, *arguments))

    if teams.parts.value == 1:
        is_held = teams.length <= TURNS * teams.size.value
        return [launch("held" if is_held else "streamed", chain, teams, operands, *targets)]
    steps: list[Step] = []
    partials: tuple[Tensor, ...] = ()
    for done, reduction in enumerate(chain.reductions):
        partial = Tensor.empty(
            (teams.parts.value, teams.count, lanes if columns else 1), reduction.formula.dtype
        )
        so_far = Chain(chain.reductions[: done + 1], (), (), lanes, columns)
        steps.append(launch("reduce_part", so_far, teams, operands, partials, partial, teams.parts.value))
        partials += (partial,)
    last = teams if elements else teams._replace(parts=Divisor(1))
    return [*steps, launch("finish_part", chain, last, operands, partials, teams.parts.value, *targets)]


def _leader(tensors: list[Tensor]) -> Tensor:
    """The tensor with the most bytes to move."""
    return max(
        tensors, key=lambda t: t.dtype.itemsize * math.prod(n for n, s in zip(t.shape, t.strides) if s)
    )


def _arranged(tensors: list[Tensor], rank: int) -> tuple[list[Tensor], int, bool]:
    """The tensors with their rows in memory order, the axes that number them, and whether they are columns."""
    leader = _leader(tensors)
    strides = [abs(stride) or math.inf for stride in leader.strides]
    columns = min(strides[:rank], default=math.inf) < min(strides[rank:], default=math.inf)
    order = [*sorted(range(rank), key=lambda axis: -strides[axis]), *range(rank, leader.rank)]
    tensors = [tensor.permute(order) for tensor in tensors]
    if rank == leader.rank:
        tensors = [tensor.unsqueeze(rank) for tensor in tensors]
    # Columns are packed along the last of these axes. Rows keep a run-time stride there, as along the others.
    for _ in range(rank, ROW_RANK):
        tensors = [tensor.unsqueeze(0) for tensor in tensors]
    return tensors, max(rank, ROW_RANK), columns


def _lanes(tensors: list[Tensor], axis: int, reductions: tuple[Reduction, ...]) -> int:
    """A whole pack or one element. Sizes in between would each be another kernel."""
    walked = [tensor for tensor in tensors if tensor.strides[axis]]
    if not walked or any(tensor.strides[axis] != 1 for tensor in walked):
        return 1
    total_bytes = max(reduction.formula.dtype.itemsize for reduction in reductions)
    lanes = min(VECTOR_BYTES // max(t.dtype.itemsize for t in walked), MAX_TOTAL_BYTES // total_bytes)
    others = (stride for tensor in walked for other, stride in enumerate(tensor.strides) if other != axis)
    return lanes if widest_pack(walked, walked[0].shape[axis], *others) >= lanes else 1


def _teams(
    rows: list[int], along: list[int], column_bytes: int | None, context: Context
) -> tuple[Teams, int]:
    """The teams, and the threads in a block. `column_bytes` is the size of a pack, if the rows are columns."""
    length = math.prod(along)
    size, pitch = min(power_of_two_above(ceil_div(length, TURNS)), THREADS), 1
    if column_bytes:
        pitch = min(power_of_two_above(rows[-1]), WARP, max(LINE_BYTES // column_bytes, THREADS // size))
        size = min(size, THREADS // pitch)
    extents = [*rows[:-1], ceil_div(rows[-1], pitch) * pitch]
    count, threads = math.prod(extents), THREADS
    while threads > max(size * pitch, WARP) and count * size < threads * context.sm_count:
        threads //= 2
    blocks, loops = ceil_div(count * size, threads), ceil_div(length, size * TURNS)
    parts = ceil_div(loops, MAX_LOOPS)
    if loops > SPLIT_LOOPS and blocks < context.sm_count:
        parts = max(parts, min(loops, ceil_div(BLOCKS_PER_SM * context.sm_count, blocks)))
    part_length = ceil_div(loops, parts) * size * TURNS
    teams = Teams(
        Divisor(size),
        Divisor(pitch),
        tuple(map(Divisor, extents[1:])),
        rows[-1],
        count,
        tuple(map(Divisor, along[1:])),
        length,
        Divisor(ceil_div(length, part_length)),
        part_length,
    )
    return teams, threads
