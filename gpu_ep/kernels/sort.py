"""One pass of a stable radix sort: `count` each tile's digits, `scan` the counts, `place` the entries.

`counts` has a row for each tile and one more for the totals. A block has one thread for each digit.
"""

from collections.abc import Callable
from typing import Any

from gpu_ep.kernels.atomics import count_bits, peers_of, warp_barrier
from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    cast,
    device_function,
    index,
    shared,
    shuffle,
    thread_in_block,
    where,
    with_lane,
)
from gpu_ep.kernels.packs import across, gather, lane_numbers
from gpu_ep.steps import THREADS, WARP

DIGITS, WARPS = THREADS, THREADS // WARP
TALLIES = WARPS * DIGITS


@device_function
def _rank_in_warp(entries: Any, shift: Any, tallies: Any, turns: int) -> tuple[Any, Any, Any, Any]:
    """The thread's entries: their numbers, keys and digits, and how many of that digit the warp had before.

    Leaves the count of each digit in each warp in `tallies`. Entries past the end take the last places.
    """
    warp, lane = divmod(thread_in_block(), WARP)
    numbers = ((block_index() * WARPS + warp) * turns + lane_numbers(turns)) * WARP + lane
    keys = gather(entries.keys, min(numbers, entries.count - 1))
    digits = where(numbers < entries.count, index(keys >> shift) & (DIGITS - 1), DIGITS - 1)
    for row in range(WARPS):
        tallies[row * DIGITS + thread_in_block()] = 0
    barrier()
    ranks, earlier = digits, (1 << cast(lane, "uint32")) - 1
    for turn in range(turns):
        tally, peers = tallies + (warp * DIGITS + digits[turn]), peers_of(digits[turn])
        before = tally[0]
        ranks = with_lane(ranks, turn, before + count_bits(peers & earlier))
        warp_barrier()
        if not peers & earlier:
            tally[0] = before + count_bits(peers)
        warp_barrier()
    barrier()
    return numbers, keys, digits, ranks


def count(turns: int) -> Callable[..., None]:
    """A thread looks at `turns` keys, and writes the tile's count of one digit."""

    def kernel(entries: Any, shift: Any, counts: Any) -> None:
        tallies, digit = shared("int32", TALLIES), thread_in_block()
        _rank_in_warp(entries, shift, tallies, turns)
        counts[block_index() * DIGITS + digit] = across(
            "add", gather(tallies, lane_numbers(WARPS) * DIGITS + digit)
        )

    return kernel


def scan(columns: int, depth: int) -> Callable[..., None]:
    """A thread turns one digit's counts, in one strip of the tiles, into the sums of those before them."""
    strips = THREADS // columns

    def kernel(counts: Any, tiles: Any, length: Any, largest_sum: Any) -> None:
        # `largest_sum` only makes the indices wide enough.
        sums = shared("int64", THREADS)
        strip, column = divmod(thread_in_block(), columns)
        cells = counts + (block_index() * columns + column)
        start, stop, total = strip * length, min(strip * length + length, tiles), index(0)
        for first in range(start, stop, depth):
            rows = first + lane_numbers(depth)
            total += across("add", where(rows < stop, index(gather(cells, min(rows, stop - 1) * DIGITS)), 0))
        sums[thread_in_block()] = total
        barrier()
        total = index(0)
        for other in range(strip):
            total += index(sums[other * columns + column])
        for first in range(start, stop, depth):
            found = index(gather(cells, min(first + lane_numbers(depth), stop - 1) * DIGITS))
            for turn in range(depth):
                if first + turn < stop:
                    cells[(first + turn) * DIGITS] = total
                    total += found[turn]
        if strip == strips - 1:
            cells[tiles * DIGITS] = total

    return kernel


def place(turns: int) -> Callable[..., None]:
    """A thread finds where one digit's entries start for each warp, and then moves `turns` entries."""

    def kernel(entries: Any, shift: Any, counts: Any, tiles: Any, moved: Any) -> None:
        tallies, starts, sums = (
            shared("int32", TALLIES),
            shared("int64", DIGITS),
            shared("int64", WARPS),
        )
        digit = thread_in_block()
        warp, lane = divmod(digit, WARP)
        total, in_earlier_tiles = (
            index(counts[tiles * DIGITS + digit]),
            index(counts[block_index() * DIGITS + digit]),
        )
        running = total
        for distance in (1, 2, 4, 8, 16):
            running += where(lane >= distance, shuffle(running, lane - distance), 0)
        if lane == WARP - 1:
            sums[warp] = running
        numbers, keys, digits, ranks = _rank_in_warp(entries, shift, tallies, turns)
        sources = gather(entries.sources, min(numbers, entries.count - 1))
        warps = lane_numbers(WARPS)
        running += across("add", where(warps < warp, index(gather(sums, warps)), 0))
        starts[digit], before = running - total + in_earlier_tiles, index(0)
        for row in range(WARPS):
            tally = tallies[row * DIGITS + digit]
            tallies[row * DIGITS + digit] = before
            before += tally
        barrier()
        places = index(gather(starts, digits)) + gather(tallies, warp * DIGITS + digits) + ranks
        for turn in range(turns):
            if numbers[turn] < entries.count:
                moved.keys[places[turn]], moved.sources[places[turn]] = keys[turn], sources[turn]

    return kernel
