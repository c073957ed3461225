"""GridSample. A block works out the taps of a tile of output pixels once, and every channel reuses them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    device_function,
    full,
    index,
    index_type,
    load,
    rounded_product,
    shared,
    static,
    store,
    thread_in_block,
    where,
)
from gpu_ep.kernels.packs import gather, lane_numbers
from gpu_ep.steps import THREADS
from tercet import dtypes

CUBIC_A = -0.75
# Taps travel through shared memory in fours, which is one access for the offsets and one for the weights.
QUAD = 4


@device_function
def _cubic_weights(fraction: Any) -> Any:
    tap = lane_numbers(4)
    distance = where(tap < 2, fraction + (1 - tap), (tap - 1) - fraction)
    # Rounded as on the CPU: a float64 image would show the difference in a float32 grid's weights.
    near = rounded_product(CUBIC_A + 2, distance) - (CUBIC_A + 3)
    near = rounded_product(near * distance, distance) + 1
    far = rounded_product(CUBIC_A, distance) - 5 * CUBIC_A
    far = rounded_product(rounded_product(far, distance) + 8 * CUBIC_A, distance) - 4 * CUBIC_A
    return where((tap == 1) | (tap == 2), near, far)


def _axis_sampler(side: int, padding: str, align_corners: bool) -> Any:
    edge, lead = int(not align_corners), side // 4
    reflects, pads_zeros, is_nearest, is_cubic = (
        padding == "reflection",
        padding == "zeros",
        side == 1,
        side == 4,
    )

    @device_function
    def sample_axis(coordinate: Any, size: Any) -> tuple[Any, Any]:
        """Each tap's position, or -1 where it is not read, and its weight."""
        if align_corners:
            position = rounded_product((coordinate + 1) / 2, size - 1)
        else:
            position = (rounded_product(coordinate + 1, size) - 1) / 2
        period = max(2 * (size - 1 + edge), 2)
        if reflects:
            position -= rounded_product(round(position / period), period)
        # Further out changes nothing, and would not fit an integer. NaN stays, and spreads to the weights.
        position = min(max(position, -size - 3), size + 3)
        is_number = position == position
        base = round(position) if is_nearest else math.floor(position)
        fraction, tap = position - base, lane_numbers(side)
        places = index(where(is_number, base, 0)) - lead + tap
        if reflects:
            places = where(places < 0, -places - edge, places)
            places = where(places >= size, period - edge - places, places)
            places = where(places < 0, -places - edge, places)
        clamped = min(max(places, 0), size - 1)
        if pads_zeros:
            clamped = where(clamped == places, clamped, -1)
        if is_nearest:
            clamped = where(is_number, clamped, -1)
        return clamped, _cubic_weights(fraction) if is_cubic else where(tap == 0, 1 - fraction, fraction)

    return sample_axis


def _tap_finder(side: int, rank: int, padding: str, align_corners: bool, capacity: int) -> Any:
    sample_axis, is_volume, blends = _axis_sampler(side, padding, align_corners), rank == 3, side > 1
    quad = min(side**rank, QUAD)
    quads = side**rank // quad

    @device_function
    def find_taps(point: Any, image: Any, sizes: Any, step: Any, offsets: Any, weights: Any) -> None:
        """Writes one pixel's taps: an offset in x, or -1 for a tap that counts as 0, and a weight."""
        columns, across = sample_axis(point[0], sizes[-1])
        rows, down = sample_axis(point[1], sizes[-2])
        layers, deep = sample_axis(point[2], sizes[0])
        for number in range(quads):
            tap = number * quad + lane_numbers(quad)
            column, row, layer = columns[tap % side], rows[tap // side % side], index(0)
            weight = across[tap % side] * down[tap // side % side]
            if is_volume:
                layer, weight = layers[tap // side // side], weight * deep[tap // side // side]
            offset = image + ((layer * sizes[-2] + row) * sizes[-1] + column) * step
            # A weight that is NaN must meet some value, to make the result NaN.
            missing = where(weight == weight, -1, 0) if blends else -1
            store(offsets, number * capacity * quad, where((column | row | layer) < 0, missing, offset))
            if blends:
                store(weights, number * capacity * quad, weight)

    return find_taps


def sample(
    side: int,
    rank: int,
    padding: str,
    align_corners: bool,
    types: tuple[np.dtype, np.dtype],
    channels_last: bool,
    lanes: int,
    reads_pairs: bool,
    capacity: int,
) -> Callable[..., None]:
    """A thread first finds the taps of one pixel of the tile, and then blends `lanes` channels at a time.

    With channels last, those are one pack, and threads run through the tile as it lies in y, so a warp reads
    whole pixels and writes whole lines for any number of channels. With channels first, threads run along the
    pixels, and each gathers from `lanes` planes. `side` is the number of taps along an axis.
    """
    find_taps = _tap_finder(side, rank, padding, align_corners, capacity)
    value_type, grid_type = (static(dtypes.computed_as(dtype)) for dtype in types)
    quad, blends = min(side**rank, QUAD), side > 1
    quads, masks = side**rank // quad, padding == "zeros" or not blends
    table, coordinates = capacity * side**rank, capacity * rank

    @device_function
    def read_point(grid: Any, pixels: Any) -> Any:
        pixel = thread_in_block()
        if reads_pairs:
            return load(grid, 2 * pixel, 2) if pixel < pixels else full(0, grid_type, 2)
        # Three coordinates are no vector, so the block reads them flat and hands them round.
        staged = shared(grid_type, coordinates)
        numbers = lane_numbers(rank) * THREADS + thread_in_block()
        found = gather(grid, min(numbers, pixels * rank - 1))
        for turn in range(rank):
            if numbers[turn] < pixels * rank:
                staged[numbers[turn]] = found[turn]
        barrier()
        return gather(staged, min(pixel, pixels - 1) * rank + lane_numbers(rank))

    @device_function
    def blend(x: Any, channels: Any, offsets: Any, weights: Any) -> Any:
        total = full(0, value_type, lanes)
        for number in range(quads):
            taps = load(offsets, number * capacity * quad, quad)
            shares = load(weights, number * capacity * quad, quad) if blends else taps
            for tap in range(quad):
                offset = (max(taps[tap], 0) if masks else taps[tap]) + channels
                value = load(x, offset, lanes) if channels_last else gather(x, offset)
                blended = total + value * shares[tap] if blends else value
                total = where(taps[tap] < 0, total, blended) if masks else blended
        return total

    def kernel(x: Any, grid: Any, y: Any, image: Any, tiling: Any) -> None:
        offsets, weights = shared(index_type(), table), shared(value_type, table)
        tile, group = divmod(block_index(), tiling.groups)
        thread, first = thread_in_block(), tile * tiling.tile
        pixels = min(tiling.pixels - first, tiling.tile)
        point = read_point(grid + first * rank, pixels)
        if thread < pixels:
            start = (first + thread) // tiling.per_image * image.channels * image.plane
            step = image.channels if channels_last else 1
            find_taps(point, start, image.sizes, step, offsets + thread * quad, weights + thread * quad)
        barrier()
        if channels_last:
            for item in range(thread, pixels * tiling.packs, THREADS):
                pixel, pack = divmod(item, tiling.packs)
                total = blend(x, pack * lanes, offsets + pixel * quad, weights + pixel * quad)
                store(y, first * image.channels + item * lanes, total)
            return
        row, pixel = divmod(thread, capacity)
        if pixel >= pixels:
            return
        batch, within = divmod(first + pixel, tiling.per_image)
        result = y + (batch * image.channels * tiling.per_image + within)
        stop = min((group + 1) * tiling.packs * lanes, image.channels)
        for channel in range((group * tiling.packs + row) * lanes, stop, THREADS // capacity * lanes):
            planes = min(channel + lane_numbers(lanes), stop - 1) * image.plane
            total = blend(x, planes, offsets + pixel * quad, weights + pixel * quad)
            for lane in range(lanes):
                if channel + lane < stop:
                    result[(channel + lane) * tiling.per_image] = total[lane]

    return kernel
