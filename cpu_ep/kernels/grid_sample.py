"""GridSample. Taps are worked out once for a block of output pixels, a vector of pixels at a time.

Every channel then reuses them: in NHWC as whole vectors of channels, and in NCHW by gathering pixels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpu_ep.kernels.intrinsics import (
    Pointer,
    Vector,
    convert,
    floor,
    fma,
    gather,
    gather_pairs,
    helper,
    load,
    local,
    maximum,
    minimum,
    rint,
    splat,
    store,
    where,
)

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
CUBIC_A = -0.75


@helper
def _cubic_weight(distance: Vector, is_near: bool) -> Vector:
    if is_near:
        return ((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance * distance + 1
    return ((CUBIC_A * distance - 5 * CUBIC_A) * distance + 8 * CUBIC_A) * distance - 4 * CUBIC_A


def _axis_sampler(mode: str, padding: str, align_corners: bool, offset_type: np.dtype, lanes: int) -> Any:
    taps, edge = TAPS[mode], int(not align_corners)
    reflects, pads_zeros = padding == "reflection", padding == "zeros"

    @helper
    def sample_axis(grid: Vector, size: int, places: Pointer, weights: Pointer) -> None:
        """Each tap's position, or -1 where it is not read, and its weight."""
        position = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
        period = max(2 * (size - 1 + edge), 2)
        if reflects:
            position = position - rint(position / period) * period
        # Further out changes nothing, and would not fit an integer. NaN stays, and spreads to the weights.
        position = minimum(maximum(position, -size - 3), size + 3)
        is_number = position == position
        base = rint(position) if taps == 1 else floor(position)
        fraction, first = position - base, convert(where(is_number, base, 0), offset_type) - taps // 4
        for tap in range(taps):
            place = first + tap
            if reflects:
                place = where(place < 0, -place - edge, place)
                place = where(place >= size, period - edge - place, place)
                place = where(place < 0, -place - edge, place)
            clamped = minimum(maximum(place, 0), size - 1)
            is_read = is_number & (clamped == place) if pads_zeros else is_number
            store(places + tap * lanes, where(is_read, clamped, -1))
            if taps == 4:
                distance = fraction + (1 - tap) if tap < 2 else (tap - 1) - fraction
                store(weights + tap * lanes, _cubic_weight(distance, tap == 1 or tap == 2))
            else:
                store(weights + tap * lanes, fraction if tap else 1 - fraction)

    return sample_axis


def grid_sample(
    mode: str,
    padding: str,
    align_corners: bool,
    rank: int,
    channels_last: bool,
    in_pairs: bool,
    types: tuple[np.dtype, np.dtype, np.dtype],
    lanes: int,
    channel_lanes: int,
    block: int,
) -> Callable[..., None]:
    """`in_pairs` reads the two taps along a line, which adjoin or coincide, with one load."""
    dtype, coordinate_type, offset_type = types
    sample_axis = _axis_sampler(mode, padding, align_corners, offset_type, lanes)
    side, blends = TAPS[mode], mode != "nearest"
    taps, per_axis, room = side**rank, side * lanes, rank * side * lanes
    masks = padding == "zeros" or not blends

    @helper
    def find_taps(
        grid: Pointer, sizes: Any, pixel_step: int, offsets: Pointer, is_read: Pointer, weights: Pointer
    ) -> None:
        places, shares = local(offset_type, room), local(coordinate_type, room)
        for axis in range(rank):
            coordinates = load(grid + axis, lanes, rank)
            sample_axis(
                coordinates, sizes[rank - 1 - axis], places + axis * per_axis, shares + axis * per_axis
            )
        for tap in range(taps):
            offset, lowest = splat(0, offset_type, lanes), splat(0, offset_type, lanes)
            weight, step, digits = splat(1, coordinate_type, lanes), pixel_step, tap
            for axis in range(rank):
                at = axis * per_axis + digits % side * lanes
                place = load(places + at, lanes)
                offset, lowest, weight = (
                    offset + place * step,
                    minimum(lowest, place),
                    weight * load(shares + at, lanes),
                )
                step, digits = step * sizes[rank - 1 - axis], digits // side
            store(offsets + tap * block, where(lowest < 0, 0, offset))
            if masks:
                store(is_read + tap * block, lowest + 1)
            if blends:
                store(weights + tap * block, convert(weight, dtype))

    @helper
    def blend_channels(image: Pointer, to: Pointer, channels: int, tables: Any, zeros: Pointer) -> None:
        offsets, is_read, weights = tables
        for start in range(0, channels, channel_lanes):
            c = min(start, channels - channel_lanes)
            total = splat(0, dtype, channel_lanes)
            for tap in range(taps):
                source = zeros if masks and not is_read[tap * block] else image + (offsets[tap * block] + c)
                value = load(source, channel_lanes)
                total = fma(value, weights[tap * block], total) if blends else value
            store(to + c, total)

    @helper
    def add_tap(total: Vector, value: Vector, tables: Any, tap: int) -> Vector:
        _, is_read, weights = tables
        if masks:
            value = where(load(is_read + tap * block, lanes) == 0, 0, value)
        return fma(value, load(weights + tap * block, lanes), total) if blends else value

    @helper
    def blend_pixels(plane: Pointer, tables: Any, pairs: Pointer) -> Vector:
        offsets, total = tables[0], splat(0, dtype, lanes)
        for tap in range(0, taps, 2 if in_pairs else 1):
            if in_pairs:
                low, high = gather_pairs(plane, pairs + tap * block, lanes)
                start = load(pairs + tap * block, lanes)
                for own in range(tap, tap + 2):
                    value = where(load(offsets + own * block, lanes) == start, low, high)
                    total = add_tap(total, value, tables, own)
            else:
                total = add_tap(total, gather(plane, offsets + tap * block, lanes), tables, tap)
        return total

    def kernel(
        first: int, last: int, x: Pointer, grid: Pointer, y: Pointer, sizes: Any, counts: Any, zeros: Pointer,
        offsets: Pointer, is_read: Pointer, weights: Pointer, pairs: Pointer,
    ) -> None:  # fmt: skip
        """An item is one block of an image's output pixels, for one group of channels."""
        channels, plane, pixels, count, group = counts
        blocks, groups = -(-pixels // count), -(-channels // group)
        for item in range(first, last):
            image, begin = item // (blocks * groups), min(item % blocks * count, pixels - count)
            for start in range(0, count, lanes):
                i = min(start, count - lanes)
                coordinates = grid + (image * pixels + begin + i) * rank
                find_taps(
                    coordinates,
                    sizes,
                    channels if channels_last else 1,
                    offsets + i,
                    is_read + i,
                    weights + i,
                )
                for tap in range(0, taps if in_pairs else 0, 2):
                    at = tap * block + i
                    higher = maximum(load(offsets + at, lanes), load(offsets + (at + block), lanes))
                    store(pairs + at, maximum(higher, 1) - 1)
            source, result = x + image * channels * plane, y + image * channels * pixels
            if channels_last:
                for i in range(count):
                    tables = offsets + i, is_read + i, weights + i
                    blend_channels(source, result + (begin + i) * channels, channels, tables, zeros)
            else:
                first_channel = item // blocks % groups * group
                for c in range(first_channel, min(first_channel + group, channels)):
                    for start in range(0, count, lanes):
                        i = min(start, count - lanes)
                        tables = offsets + i, is_read + i, weights + i
                        blended = blend_pixels(source + c * plane, tables, pairs + i)
                        store(result + (c * pixels + begin + i), blended)

    return kernel
