"""GridSample: a block takes a tile of output pixels, and all their channels or, in NCHW, a group of them."""

import math
from typing import NamedTuple

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import SECTOR_BYTES, THREADS, WARP, Divisor, Kernel, Launch, Step, ceil_div
from tercet import dtypes
from tercet.primitives import GridSample

TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
# Shared memory for a tile's taps. More would cost occupancy, and L1 cache that the image needs.
TABLE_BYTES = 16 << 10
# Planes that a thread gathers from at once.
PLANES = 4
# Packs for each thread: enough to make finding the taps cheap, unless that leaves too few blocks.
MAX_TURNS, BLOCKS_PER_SM = 8, 4


class Image(NamedTuple):
    sizes: tuple[int, ...]
    channels: int
    plane: int


class Tiling(NamedTuple):
    # Output pixels in all, in one image and in one tile.
    pixels: int
    per_image: Divisor
    tile: int
    # Blocks for each tile, and packs of channels for each block.
    groups: Divisor
    packs: Divisor


def schedule(primitive: GridSample, context: Context) -> list[Step]:
    x, grid, y = primitive.x, primitive.grid, primitive.y
    (batch, channels, *sizes), side = x.shape, TAPS_PER_AXIS[primitive.mode]
    per_image, rank = math.prod(y.shape[2:]), len(sizes)
    pixels = batch * per_image
    pixel_bytes = side**rank * (dtypes.INT32.itemsize + dtypes.computed_as(x.dtype).itemsize)
    capacity = min(max(_power_of_two_within(TABLE_BYTES // pixel_bytes), WARP), THREADS)
    # One channel lies the same way in both layouts.
    channels_last = primitive.layout == "NHWC" or channels == 1
    lanes = widest_pack((x, y), channels) if channels_last else min(channels, PLANES)
    packs = ceil_div(channels, lanes)
    turns = min(max(pixels * packs // (BLOCKS_PER_SM * context.sm_count * THREADS), 1), MAX_TURNS)
    if channels_last:
        # Tiles start on a sector of y and of the grid.
        least = SECTOR_BYTES // math.gcd(
            SECTOR_BYTES, channels * y.dtype.itemsize, rank * grid.dtype.itemsize
        )
        tile, groups = min(max(_power_of_two_within(turns * THREADS // packs), least), capacity), 1
    else:
        tile, groups = capacity, ceil_div(packs, turns * THREADS // capacity)
    kernel = Kernel.of(
        "grid_sample",
        "sample",
        side=side,
        rank=rank,
        padding=primitive.padding,
        align_corners=primitive.align_corners,
        types=(x.dtype, grid.dtype),
        channels_last=channels_last,
        lanes=lanes,
        reads_pairs=rank == 2 and grid.offset % 2 == 0,
        capacity=capacity,
    )
    image = Image(tuple(sizes), channels, math.prod(sizes))
    tiling = Tiling(pixels, Divisor(per_image), tile, Divisor(groups), Divisor(ceil_div(packs, groups)))
    return [Launch(kernel, (ceil_div(pixels, tile) * groups,), (THREADS,), (x, grid, y, image, tiling))]


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)
