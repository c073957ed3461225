"""A stable radix sort of keys, each with a second number that travels with it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpu_ep.steps import SECTOR_BYTES, THREADS, Kernel, Launch, Step, ceil_div
from tercet.tensor import Tensor

# A block has one thread for each digit.
DIGIT_BITS = THREADS.bit_length() - 1
# Keys for each thread, and counts that a thread loads at once.
TURNS, SCAN_DEPTH = 8, 8
SCAN_COLUMNS = SECTOR_BYTES // 4


class Entries(NamedTuple):
    keys: Tensor
    sources: Tensor
    count: int  # type: ignore[assignment]

    @staticmethod
    def empty(count: int, dtype: np.dtype) -> Entries:
        return Entries(Tensor.empty((count,), dtype), Tensor.empty((count,), dtype), count)


def sort(entries: Entries, largest_key: int) -> tuple[list[Step], Entries]:
    """The steps, and where they leave the sorted entries."""
    tiles, dtype = ceil_div(entries.count, TURNS * THREADS), entries.keys.dtype
    count, place = (Kernel.of("sort", name, turns=TURNS) for name in ("count", "place"))
    scan = Kernel.of("sort", "scan", columns=SCAN_COLUMNS, depth=SCAN_DEPTH)
    strips = THREADS // SCAN_COLUMNS
    steps: list[Step] = []
    for shift in range(0, largest_key.bit_length(), DIGIT_BITS):
        counts, moved = Tensor.empty((tiles + 1, THREADS), dtype), Entries.empty(entries.count, dtype)
        steps += [
            Launch.over(tiles * THREADS, count, entries, shift, counts),
            Launch.over(strips * THREADS, scan, counts, tiles, ceil_div(tiles, strips), entries.count),
            Launch.over(tiles * THREADS, place, entries, shift, counts, tiles, moved),
        ]
        entries = moved
    return steps, entries
