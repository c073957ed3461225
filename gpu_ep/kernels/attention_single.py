"""Attention for one query, as in a step of decoding. Its cost is that of reading the keys and values once."""

import math
from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.attention_parts import among_threads, applied, block_combiner, matrix_of, plus_dots
from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    full,
    load,
    shared,
    static,
    store,
    thread_in_block,
    unravel,
)
from gpu_ep.kernels.packs import lane_numbers, load_each
from gpu_ep.schedules.attention import MAX_KEPT_SCORES
from gpu_ep.steps import THREADS, WARP
from tercet.formula import Formula

# The threads that share a key, and the keys that they have in flight.
TEAM, DEPTH = 8, 4
TEAMS, WARPS = THREADS // TEAM, THREADS // WARP


def single(scoring: Formula, weighting: Formula | None, lanes: int, width: int) -> Callable[..., None]:
    """A block has one query, and keeps its scores in shared memory.

    Teams read along the keys, then each thread finishes a few scores, and then threads walk down the values
    with a pack of columns each.
    """
    before, after = static(scoring), static(weighting)
    block_maximum, block_sum = block_combiner("maximum", THREADS), block_combiner("add", THREADS)
    packs, slots = width // lanes, THREADS * lanes
    groups = THREADS // packs

    def kernel(q: Any, k: Any, v: Any, y: Any, operands: Any, sizes: Any, scale: Any, blocks: Any) -> None:
        batch, scores = unravel(block_index(), blocks), shared("float32", MAX_KEPT_SCORES)
        team, member = divmod(thread_in_block(), TEAM)
        for first in range(0, sizes.keys, TEAMS * DEPTH):
            keys, dots = first + team + lane_numbers(DEPTH) * TEAMS, full(0, "float32", DEPTH)
            rows = min(keys, sizes.keys - 1) * k.strides[-2]
            for feature in range(member * lanes, sizes.depth, TEAM * lanes):
                query = load(matrix_of(q, batch), feature * q.strides[-1], lanes) * scale
                dots = plus_dots(
                    dots, (query,), load_each(matrix_of(k, batch), rows + feature * k.strides[-1], lanes)
                )
            dots = among_threads("add", dots, TEAM)
            if member < DEPTH and keys[member] < sizes.keys:
                scores[keys[member]] = dots[member]
        barrier()

        top, total = full(-math.inf, "float32", 1), full(0, "float32", 1)
        for key in range(thread_in_block(), sizes.keys, THREADS):
            scores[key] = applied(before, scores[key], operands, batch, 0, key)
            top = max(top, scores[key])
        top = block_maximum(shared("float32", WARPS), top)
        for key in range(thread_in_block(), sizes.keys, THREADS):
            scores[key] = math.exp(scores[key] - top)
            total += scores[key]
        total = block_sum(shared("float32", WARPS), total)
        for key in range(thread_in_block(), sizes.keys, THREADS):
            scores[key] = applied(after, scores[key] / total, operands, batch, 0, key)
        barrier()

        group, pack = divmod(thread_in_block(), packs)
        values = matrix_of(v, batch) + min(pack * lanes, sizes.width - lanes) * v.strides[-1]
        sums, partials = full(0, "float32", lanes), shared("float32", slots)
        for key in range(group, sizes.keys, groups):
            sums += scores[key] * load(values, key * v.strides[-2], lanes)
        store(partials, thread_in_block() * lanes, sums)
        barrier()
        if thread_in_block() < sizes.width:
            result = partials[thread_in_block()]
            for other in range(1, groups):
                result += partials[thread_in_block() + other * width]
            matrix_of(y, batch)[thread_in_block() * y.strides[-1]] = result

    return kernel
