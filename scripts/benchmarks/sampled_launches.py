"""Counts a launch from a few of its blocks. Outputs are then incomplete, and only the counts are of use."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any
from unittest import mock

import numpy as np

from gpu_ep import emulator
from gpu_ep.emulator import Stats, Traffic

# These decide what later launches do, so they run whole.
_STEERING = ("scatter_elect", "scatter_write_first", "scatter_sorted_list_entries", "sort_")


def _scaled(stats: Stats, factor: float) -> Stats:
    def each(traffic: dict[Any, Traffic]) -> dict[Any, Traffic]:
        return {key: Traffic(*(round(n * factor) for n in astuple(value))) for key, value in traffic.items()}

    return replace(
        stats,
        threads=round(stats.threads * factor),
        thread_instructions=round(stats.thread_instructions * factor),
        warp_instructions=round(stats.warp_instructions * factor),
        accesses=each(stats.accesses),
        block_accesses=each(stats.block_accesses),
    )


@contextlib.contextmanager
def sampling(most_blocks: int) -> Iterator[None]:
    """Emulated devices run this many random blocks of a launch, and scale the counts to its grid."""
    whole = emulator.launch

    def launch(
        program: emulator.Program, memory: emulator.Memory, grid: Sequence[int], *rest: Any, **options: Any
    ) -> Stats:
        total = math.prod(grid)
        if total <= most_blocks or program.name.startswith(_STEERING):
            return whole(program, memory, grid, *rest, **options)
        blocks = np.random.default_rng(0).choice(total, most_blocks, replace=False)
        stats = whole(program, memory, grid, *rest, blocks=blocks, **options)
        # What the other blocks would have written counts as initialised.
        for address, nbytes in options["extents"]:
            memory.view(address, np.uint8, (nbytes,), (1,), write=True)
        return _scaled(stats, total / most_blocks)

    with mock.patch.object(emulator, "launch", launch):
        yield
