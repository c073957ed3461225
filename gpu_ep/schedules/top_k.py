"""TopK: blocks pick the best k of each tile of a row, and the winners meet again until one tile is left.

Where k is too large for that to shorten a row much, the sorted tiles are merged in pairs instead. Only indices
pass from one launch to the next. A row's length stands for an entry that is not there.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpu_ep.schedules.context import Context
from gpu_ep.schedules.teams import power_of_two_above
from gpu_ep.steps import THREADS, Divisor, Kernel, Launch, Step, ceil_div
from tercet import dtypes
from tercet.formula import Formula, Term, equal, where
from tercet.primitives import TopK
from tercet.tensor import Tensor

# Entries that a block holds in shared memory.
TILE = 4 * THREADS
MAX_TOURNAMENT_K = TILE // 4


class Round(NamedTuple):
    """One launch's view of the problem."""

    x: Tensor
    length: int
    # The indices that are still in the running, and their number in a row. Unless it is the first round.
    candidates: Tensor
    candidate_count: int
    is_first: int
    # It leaves `kept` indices for each of a row's `groups`, and their values too if it is the last.
    winners: Tensor
    values: Tensor
    groups: Divisor
    all_groups: int
    kept: Divisor


def _key(dtype: np.dtype, descending: bool) -> Formula:
    """From an element's bits to an unsigned number that is smaller for the element that comes first."""
    bits = dtypes.bits_of(dtype)
    sign = 1 << 8 * dtype.itemsize - 1

    def key(raw: Term) -> Term:
        ordered = raw ^ sign if dtype.kind == "i" else raw
        if dtype in dtypes.FLOATS:
            magnitude, infinity = raw & sign - 1, int(np.array(np.inf, dtype).view(bits))
            ordered = where((raw < sign) | equal(magnitude, 0), magnitude | sign, ~raw)
            ordered = where(magnitude > infinity, 2 * sign - 1, ordered)
        return (~ordered if descending else ordered).cast(np.promote_types(bits, dtypes.UINT32))

    return Formula.of(key, [bits])


def schedule(top: TopK, context: Context) -> list[Step]:
    (rows, length), k = top.x.shape, top.y.shape[1]
    x, values, key = top.x.as_bits(), top.y.as_bits(), _key(top.x.dtype, top.descending)
    steps: list[Step] = []
    candidates, count, groups = top.indices, length, 0
    while groups != 1:
        merges = bool(steps) and k > MAX_TOURNAMENT_K
        width = 2 * candidates.shape[-1] if merges else min(power_of_two_above(count), TILE)
        groups, kept = ceil_div(count, width), min(k, width)
        winners = top.indices if groups == 1 else Tensor.empty((rows, groups, kept), dtypes.INT64)
        sizes = (Divisor(groups), rows * groups, Divisor(kept))
        given = Round(x, length, candidates, count, int(not steps), winners, values, *sizes)
        if merges:
            kernel = Kernel.of("top_k", "merge", key=key)
            steps.append(Launch.over(rows * groups * width, kernel, given, Divisor(width // 2)))
        else:
            kernel, blocks = Kernel.of("top_k", "select", key=key), ceil_div(rows * groups * width, TILE)
            steps.append(
                Launch.over(blocks * THREADS, kernel, given, Divisor(width), power_of_two_above(kept))
            )
        candidates, count = winners, groups * kept
    return steps
