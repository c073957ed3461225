"""Reductions, and chains of them with maps. A team of threads shares out each row.

A row that fits its team's registers is read once. A longer one is read again for each reduction, and if such
rows are too few to fill the GPU they are cut into parts, with a launch for each reduction.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.schedules.map import relaid_like
from gpu_ep.schedules.teams import TURNS, Teams, launch_teams, teams_for
from gpu_ep.steps import THREADS, VECTOR_BYTES, Divisor, Fixed, Kernel, Launch, Step, View
from tercet.formula import Formula
from tercet.plan.rows import Reduction, Rows, as_rows, reduction_stage
from tercet.primitives import Reduce
from tercet.tensor import Tensor

# Keeps the totals of four reductions within a block's shared memory.
MAX_TOTAL_BYTES = 32
# Rows are always numbered by this many axes, so that a batch of 1 needs no kernel of its own.
ROW_RANK = 3


class Chain(NamedTuple):
    """What is compiled in."""

    reductions: tuple[Reduction, ...]
    # Those of the results that have a value for each element, and of those with one for each row.
    elements: tuple[Formula, ...]
    summaries: tuple[Formula, ...]
    lanes: int
    # A pack's lanes are neighbouring rows, and not neighbours in one row.
    columns: bool


class Table(NamedTuple):
    """A `Lookup`, as an argument."""

    operand: Fixed
    formula: Fixed
    extent: int
    pitch: int
    status: Tensor


class Operands(NamedTuple):
    views: tuple[View, ...]
    tables: tuple[Table, ...]


def schedule(primitive: Rows | Reduce, context: Context) -> list[Step]:
    if isinstance(primitive, Reduce):
        seed = reduction_stage(primitive)
        assert seed is not None
        primitive = as_rows([seed[0]], seed[1], lambda buffer: True)
    tensors, rank, columns = _arranged(primitive, context)
    packed = rank - 1 if columns else tensors[0].rank - 1
    lanes = _lanes(tensors, packed, primitive.reductions)
    shape = [extent // lanes if axis == packed else extent for axis, extent in enumerate(tensors[0].shape)]
    pack_bytes = lanes * _leader(tensors).dtype.itemsize
    teams, threads = teams_for(shape[:rank], shape[rank:], pack_bytes if columns else None, THREADS, context)

    def view(tensor: Tensor) -> View:
        strides: list[int | Fixed] = [*tensor.strides[:rank], *(s or Fixed(0) for s in tensor.strides[rank:])]
        step = tensor.strides[packed]
        strides[packed] = Fixed(step * lanes) if step in (0, 1) else step
        return View(tensor, tuple(strides), Fixed(int(step != 0)))

    tables = (
        Table(Fixed(number), Fixed(index), gather.x.shape[1], gather.x.shape[2], context.status(gather))
        for number, index, gather in primitive.lookups
    )
    operands = Operands(tuple(map(view, tensors[: len(primitive.operands)])), tuple(tables))
    results = list(zip(primitive.formulas, tensors[len(primitive.operands) :]))
    summaries = [(formula, y) for formula, y in results if not any(y.strides[rank:])]
    elements = [(formula, y) for formula, y in results if any(y.strides[rank:])]
    chain = Chain(
        primitive.reductions, tuple(f for f, _ in elements), tuple(f for f, _ in summaries), lanes, columns
    )
    targets = tuple(tuple(view(y) for _, y in group) for group in (elements, summaries))

    def launch(factory: str, chain: Chain, teams: Teams, *arguments: object) -> Launch:
        return launch_teams(Kernel.of("rows", factory, chain=chain), teams, threads, *arguments)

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


def _arranged(rows: Rows, context: Context) -> tuple[list[Tensor], int, bool]:
    """The tensors with their rows in memory order, the axes that number them, and whether they are columns."""
    leader, rank = _leader([*rows.operands, *rows.results]), rows.row_rank
    tables = {lookup.operand for lookup in rows.lookups}
    tensors = [x if i in tables else relaid_like(x, leader, context) for i, x in enumerate(rows.operands)]
    tensors += rows.results
    strides = [abs(stride) or math.inf for stride in leader.strides]
    columns = not tables and min(strides[:rank], default=math.inf) < min(strides[rank:], default=math.inf)
    order = [*sorted(range(rank), key=lambda axis: -strides[axis]), *range(rank, leader.rank)]
    tensors = [tensor.permute(order) for tensor in tensors]
    if rank == leader.rank:
        tensors = [tensor.unsqueeze(rank) for tensor in tensors]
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
