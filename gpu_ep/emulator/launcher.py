"""Checks a launch as the driver would, and runs its grid in batches of bounded size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import races
from .datatypes import Array
from .errors import LaunchError
from .memory import Memory
from .program import Program, readable_name
from .scheduler import Scheduler
from .spaces import AddressSpaces
from .stats import SectorCounter, Stats
from .threads import Batch, Dim3, cached_layout

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_SHARED_BYTES = 48 * 1024  # more needs an opt-in for each function
MAX_PARAMETER_BYTES = 4096

BATCH_THREADS = 1 << 15  # enough to hide NumPy's call overhead, few enough for registers to stay in cache
BATCH_SHARED_BYTES = 1 << 24


def launch(
    program: Program,
    memory: Memory,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    extents: Sequence[tuple[int, int]] | None = None,
    blocks: Sequence[int] | Array | None = None,
    count: bool = False,
    max_steps: int = 10_000_000,
) -> Stats:
    """Run a kernel to completion.

    Args:
        args: NumPy scalars of the parameters' sizes, with pointers as `np.uint64`.
        shared_bytes: dynamic shared memory for each block.
        extents: (address, nbytes) pairs, one of which must hold each global access.
        blocks: linear indices of the blocks to run, to sample a huge grid.
        count: also measure global-memory traffic, which is several times slower.
        max_steps: how many instructions a batch may issue before it is taken to loop for ever.
    """
    try:
        grid, block = _dimensions("grid", grid, MAX_GRID), _dimensions("block", block, MAX_BLOCK)
        _check_resources(program, block, shared_bytes)
        arguments = _argument_bytes(program, args)
        indices = range(math.prod(grid)) if blocks is None else _sample(blocks, math.prod(grid))
    except LaunchError as error:
        raise LaunchError(f"kernel {readable_name(program.name)}: {error}") from None

    spaces = AddressSpaces(memory, extents, program.variables, shared_bytes)
    stats = Stats(threads=len(indices) * math.prod(block), counted=count)
    shared_per_block = max(program.static_shared_bytes + shared_bytes, 1)
    batch_blocks = min(BATCH_THREADS // math.prod(block), BATCH_SHARED_BYTES // shared_per_block)
    with np.errstate(all="ignore"):
        for first in range(0, len(indices), batch_blocks):
            chosen = np.array(indices[first : first + batch_blocks])
            layout = cached_layout(block, chosen.size)
            stamps = layout.stamps + first * races.BLOCK
            counter = SectorCounter(stats) if count else None
            spaces.begin_batch()
            batch = Batch(grid, block, chosen, layout, stamps, arguments, shared_bytes, spaces, counter)
            Scheduler(program, batch, stats, max_steps).run()
            if counter:
                counter.finish()
    return stats


def _dimensions(what: str, extents: Sequence[int], limits: Dim3) -> Dim3:
    x, y, z = (*map(int, extents), 1, 1, 1)[:3]
    if len(extents) > 3 or min(x, y, z) < 1 or x > limits[0] or y > limits[1] or z > limits[2]:
        raise LaunchError(f"{what} {tuple(extents)} is not between (1, 1, 1) and {limits}")
    return x, y, z


def _check_resources(program: Program, block: Dim3, shared_bytes: int) -> None:
    limit = math.prod(program.thread_limits.get("maxntid", [MAX_BLOCK_THREADS]))
    if math.prod(block) > min(limit, MAX_BLOCK_THREADS):
        raise LaunchError(f"block {block} has more than {min(limit, MAX_BLOCK_THREADS)} threads")
    required = program.thread_limits.get("reqntid")
    if required and block != (*required, 1, 1)[:3]:
        raise LaunchError(f"block {block} is not the required {tuple(required)}")
    if not 0 <= shared_bytes <= MAX_SHARED_BYTES - program.static_shared_bytes:
        raise LaunchError(
            f"{program.static_shared_bytes} static and {shared_bytes} dynamic bytes of shared memory"
            f" do not fit in {MAX_SHARED_BYTES}"
        )


def _argument_bytes(program: Program, args: Sequence[Any]) -> list[Array]:
    if len(args) != len(program.parameters):
        raise LaunchError(f"expected {len(program.parameters)} arguments, got {len(args)}")
    for position, (argument, parameter) in enumerate(zip(args, program.parameters, strict=True)):
        if not isinstance(argument, np.generic | np.ndarray) or argument.nbytes != parameter.nbytes:
            raise LaunchError(
                f"argument {position} must be a NumPy scalar of {parameter.nbytes} bytes, got {argument!r}"
            )
    if sum(argument.nbytes for argument in args) > MAX_PARAMETER_BYTES:
        raise LaunchError(f"the arguments take more than {MAX_PARAMETER_BYTES} bytes")
    return [np.frombuffer(argument.tobytes(), np.uint8) for argument in args]


def _sample(blocks: Sequence[int] | Array, block_count: int) -> list[int]:
    indices = sorted({int(index) for index in blocks})
    if indices and not (indices[0] >= 0 and indices[-1] < block_count):
        raise LaunchError(f"blocks {indices[0]} to {indices[-1]} are not all in a grid of {block_count}")
    return indices
