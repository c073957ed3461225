"""Elementwise kernels: y = formula(*operands), each through strides of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    evaluate,
    load,
    read,
    shared,
    static,
    store,
    thread_in_block,
    thread_index,
    unravel,
    write,
)
from gpu_ep.steps import THREADS
from tercet.formula import Formula


def strided(formula: Formula, lanes: int) -> Callable[..., None]:
    """A thread computes one pack along y's innermost axis, so a warp moves whole lines of every operand."""
    function = static(formula)

    def kernel(y: Any, operands: Any, extents: Any, packs: Any) -> None:
        pack = thread_index()
        if pack < packs:
            position = unravel(pack, extents)
            write(y, position, evaluate(function, read(operands, position, lanes)), lanes)

    return kernel


def tiled(
    formula: Formula, staged_types: tuple[np.dtype, ...], passes: int, slots: int
) -> Callable[..., None]:
    """A block computes one tile of a matrix whose rows are adjacent in y, and whose columns are in `staged`.

    Threads first walk down the columns, copying the staged operands to shared memory. Then they walk along
    the rows, computing y. Both walks number the tile's elements flat, so a tile of 3 columns keeps every
    thread busy and every sector full, as a square one does.
    """
    function, types = static(formula), static(staged_types)

    def kernel(y: Any, staged: Any, direct: Any, tiles: Any, tile: Any) -> None:
        copies = shared(types, slots)
        corner = unravel(block_index(), tiles)
        last_row = min(tile.rows - corner[-2] * tile.height, tile.height) - 1
        last_column = min(tile.columns - corner[-1] * tile.width, tile.width) - 1
        for turn in range(passes):
            column, row = divmod(turn * THREADS + thread_in_block(), tile.height)
            # Reading the edge again needs no branch, so a thread has all its loads in flight at once.
            nearest = (min(row, last_row), min(column, last_column))
            store(copies, column * tile.pitch + row, read(staged, corner + nearest, 1))
        barrier()
        for turn in range(passes):
            row, column = divmod(turn * THREADS + thread_in_block(), tile.width)
            if row <= last_row and column <= last_column:
                position = corner + (row, column)  # noqa: RUF005 (Numba cannot unpack into a tuple)
                inputs = load(copies, column * tile.pitch + row) + read(direct, position, 1)
                write(y, position, evaluate(function, inputs), 1)

    return kernel
