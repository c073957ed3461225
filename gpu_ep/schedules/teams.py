"""How threads share out rows, for reductions and running totals."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpu_ep.schedules.context import Context
from gpu_ep.steps import THREADS, WARP, Divisor, Kernel, Launch, ceil_div

# Packs of each operand that a thread has in flight at once.
TURNS = 4
LINE_BYTES = 128
# Further launches do not pay until a thread would loop this often.
SPLIT_LOOPS = 4
# And it loops at most this often, which bounds the rounding error of its sum.
MAX_LOOPS = 256
# About what it takes to keep an SM's share of the memory bus busy.
THREADS_PER_SM = 1024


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


def teams_for(
    rows: list[int], along: list[int], column_bytes: int | None, span: int, context: Context
) -> tuple[Teams, int]:
    """Teams that each lie within `span` threads, and the threads in a block.

    `column_bytes` is the size of a pack, if it is the rows that are adjacent in memory.
    """
    length = math.prod(along)
    size, pitch = min(power_of_two_above(ceil_div(length, TURNS)), span), 1
    if column_bytes:
        pitch = min(power_of_two_above(rows[-1]), WARP, max(LINE_BYTES // column_bytes, span // size))
        size = min(size, span // pitch)
    extents = [*rows[:-1], ceil_div(rows[-1], pitch) * pitch]
    count, loops = math.prod(extents), ceil_div(length, size * TURNS)
    parts = ceil_div(loops, MAX_LOOPS)
    if loops > SPLIT_LOOPS and count * size < THREADS * context.sm_count:
        parts = max(parts, min(loops, ceil_div(THREADS_PER_SM * context.sm_count, count * size)))
    part_length = ceil_div(loops, parts) * size * TURNS
    parts, threads = ceil_div(length, part_length), THREADS
    while threads > max(size * pitch, WARP) and count * size < threads * context.sm_count:
        threads //= 2
    teams = Teams(
        Divisor(size),
        Divisor(pitch),
        tuple(map(Divisor, extents[1:])),
        rows[-1],
        count,
        tuple(map(Divisor, along[1:])),
        length,
        Divisor(parts),
        part_length,
    )
    return teams, threads


def launch_teams(kernel: Kernel, teams: Teams, threads: int, *arguments: object) -> Launch:
    blocks = ceil_div(teams.count, threads // teams.size.value) * teams.parts.value
    return Launch(kernel, (blocks,), (threads,), (teams, *arguments))
