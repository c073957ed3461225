"""Scatter and gather. Pointers come as (y, updates, indices).

Only one thread ever touches an element of y, and it applies that element's updates in order. So nothing is
lost, the last duplicate wins, and the bits are the same whatever the number of threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem

from cpu_ep import records
from cpu_ep.kernels.elementwise import cut
from cpu_ep.kernels.intrinsics import (
    Pointer,
    advance,
    every,
    helper,
    load,
    local,
    locate,
    prefetch,
    splat,
    store,
    vector_function,
)
from tercet.dtypes import INT64

ROWS_AHEAD = 8
ROW_GROUP = 256
CLEAR_AHEAD = 1024


@helper
def report(status: Pointer, index: int) -> None:
    status[records.STATUS_FAILED], status[records.STATUS_INDEX] = 1, index


@helper
def is_outside(index: int, extent: int) -> Any:
    return np.uint64(index) >= np.uint64(extent)


def _updater(reduction: str, lanes: int) -> Any:
    combine = vector_function({"min": "minimum", "max": "maximum"}.get(reduction, reduction))
    replaces, is_complex = reduction == "none", reduction == "complex_mul"

    @helper
    def update(y: Pointer, source: Pointer) -> None:
        if replaces:
            store(y, load(source, lanes))
        elif is_complex:
            y[0], y[1] = y[0] * source[0] - y[1] * source[1], y[0] * source[1] + y[1] * source[0]
        else:
            store(y, combine(load(y, lanes), load(source, lanes)))

    return update


def _resolver(parts: int, negative: bool) -> Any:
    @helper
    def resolve(indices: Pointer, step: int, axes: Any, status: Pointer) -> int:
        """The offset that an index names, or -1 after reporting it."""
        offset = 0
        for part in range(parts):
            given, (extent, stride) = indices[part * step], axes[part]
            index = given + extent if negative and given < 0 else given
            if is_outside(index, extent):
                report(status, given)
                return -1
            offset += index * stride
        return offset

    return resolve


@helper
def _share(first: int, last: int, pointers: Any, extents: Any, strides: Any, split: Any) -> Any:
    """This thread's part of the nest, and how many times its two inner loops run."""
    axis, parts = split
    if axis >= 0:
        begin = cut(extents[axis], parts, first)
        pointers = advance(pointers, strides[axis], begin)
        extents = tuple_setitem(extents, axis, cut(extents[axis], parts, last) - begin)
    count = 1
    for extent in extents[:-2]:
        count *= extent
    return pointers, extents, count


def elements(reduction: str, parts: int, negative: bool, lanes: int) -> Callable[..., None]:
    """With several `lanes`, the inner loop is contiguous, and a vector of equal indices is one update."""
    update, update_vector = _updater(reduction, 1), _updater(reduction, lanes)
    resolve = _resolver(parts, negative)

    def kernel(
        first: int, last: int, pointers: Any, extents: Any, strides: Any, split: Any, axes: Any, step: int,
        status: Pointer,
    ) -> None:  # fmt: skip
        """Each element has its own index. Threads divide an axis along which updates cannot meet."""
        pointers, extents, count = _share(first, last, pointers, extents, strides, split)
        for outer in range(count):
            start = locate(pointers, extents[:-2], strides, outer)
            for row in range(extents[-2]):
                line, done = advance(start, strides[-2], row), 0
                y, source, indices = line
                _, next_source, next_indices = advance(line, strides[-2], ROWS_AHEAD)
                while lanes > 1 and done + lanes <= extents[-1]:
                    prefetch(next_source + done)
                    prefetch(next_indices + done)
                    prefetch(next_indices + (done + lanes // 2))
                    if not every(load(indices + done, lanes) == indices[done]):
                        break
                    offset = resolve(indices + done, step, axes, status)
                    if offset < 0:
                        return
                    update_vector(y + (offset + done), source + done)
                    done += lanes
                for column in range(done, extents[-1]):
                    y, source, indices = advance(line, strides[-1], column)
                    offset = resolve(indices, step, axes, status)
                    if offset < 0:
                        return
                    update(y + offset, source)

    return kernel


def slices(
    reduction: str, parts: int, negative: bool, lanes: int, line: int, is_short: bool
) -> Callable[..., None]:
    """If `is_short`, a run is exactly one vector."""
    update_vector, update_element = _updater(reduction, lanes), _updater(reduction, 1)
    resolve = _resolver(parts, negative)

    def kernel(
        first: int, last: int, pointers: Any, extents: Any, strides: Any, split: Any, axes: Any, step: int,
        status: Pointer, owner_shift: int,
    ) -> None:  # fmt: skip
        """One index moves a contiguous run. With no axis to divide, threads own alternate blocks of y."""
        pointers, extents, count = _share(first, last, pointers, extents, strides, split)
        owner_mask = split[1] - 1 if split[0] < 0 else 0
        first_owner = first if split[0] < 0 else 0
        length = lanes if is_short else extents[-1]
        whole = length // lanes * lanes
        targets, sources = local(INT64, ROW_GROUP), local(INT64, ROW_GROUP)
        for outer in range(count):
            y, source, indices = locate(pointers, extents[:-2], strides, outer)
            for group in range(0, extents[-2], ROW_GROUP):
                # Listing the rows first needs no branch on who owns each, and lets the loop look ahead.
                mine = 0
                for row in range(group, min(group + ROW_GROUP, extents[-2])):
                    offset = resolve(indices + row * strides[-2][2], step, axes, status)
                    if offset < 0:
                        return
                    targets[mine], sources[mine] = row * strides[-2][0] + offset, row * strides[-2][1]
                    mine += not is_outside((offset >> owner_shift & owner_mask) - first_owner, last - first)
                for i in range(mine):
                    ahead = min(i + ROWS_AHEAD, mine - 1)
                    to, run = y + targets[i], source + sources[i]
                    for column in range(0, min(length, 16 * line), line):
                        prefetch(y + (targets[ahead] + column))
                        prefetch(source + (sources[ahead] + column))
                    for column in range(0, whole, lanes):
                        update_vector(to + column, run + column)
                    for column in range(whole, length):
                        update_element(to + column, run + column)

    return kernel


def unpool_planes(dtype: np.dtype, lanes: int) -> Callable[..., None]:
    def kernel(
        first: int, last: int, y: Pointer, updates: Pointer, indices: Pointer, sizes: Any, strayed: Pointer
    ) -> None:
        """MaxUnpool, on the bet that each index points into its own plane, as MaxPool's do.

        Planes are then independent, and no index needs dividing. Each is cleared just ahead of its updates.
        """
        _, pixels, plane = sizes
        for item in range(first, last):
            to, cleared = y + item * plane, 0
            for at in range(item * pixels, (item + 1) * pixels):
                place = indices[at] - item * plane
                if is_outside(place, cleared):
                    if is_outside(place, plane):
                        strayed[0] = 1
                        return
                    end = min(place + CLEAR_AHEAD, plane)
                    clear(to, cleared, end)
                    cleared = end
                to[place] = updates[at]
            clear(to, cleared, plane)

    @helper
    def clear(to: Pointer, begin: int, end: int) -> None:
        whole = begin + (end - begin) // lanes * lanes
        for i in range(begin, whole, lanes):
            store(to + i, splat(0, dtype, lanes))
        for i in range(whole, end):
            to[i] = 0

    return kernel


def unpool_channel_groups() -> Callable[..., None]:
    def kernel(
        first: int, last: int, y: Pointer, updates: Pointer, indices: Pointer, sizes: Any, group: int,
        strayed: Pointer,
    ) -> None:  # fmt: skip
        """The same bet with channels last, into a cleared y. An item is `group` channels of an image."""
        channels, pixels, plane = sizes
        groups = -(-channels // group)
        for item in range(first, last):
            image, begin = item // groups, item % groups * group
            to = y + image * plane * channels
            for at in range(image * pixels * channels, (image + 1) * pixels * channels, channels):
                for c in range(begin, min(begin + group, channels)):
                    place = indices[at + c] - (image * channels + c) * plane
                    if is_outside(place, plane):
                        strayed[0] = 1
                        return
                    to[place * channels + c] = updates[at + c]

    return kernel


def unpool_anywhere() -> Callable[..., None]:
    def kernel(
        first: int, last: int, y: Pointer, updates: Pointer, indices: Pointer, sizes: Any, strides: Any, images: int,
        strayed: Pointer, status: Pointer,
    ) -> None:  # fmt: skip
        """If the bet was lost, one thread does it all again in order."""
        channels, pixels, plane = sizes
        (y_image, y_channel, y_pixel), (image_step, channel_step, pixel_step) = strides
        if not strayed[0]:
            return
        for i in range(images * channels * plane):
            y[i] = 0
        for source in range(images * channels):
            for pixel in range(pixels):
                at = source // channels * image_step + source % channels * channel_step + pixel * pixel_step
                if is_outside(indices[at], images * channels * plane):
                    report(status, indices[at])
                    return
                target, place = indices[at] // plane, indices[at] % plane
                y[target // channels * y_image + target % channels * y_channel + place * y_pixel] = updates[
                    at
                ]

    return kernel


def gather(lanes: int) -> Callable[..., None]:
    resolve = _resolver(1, True)

    def kernel(
        first: int, last: int, x: Pointer, indices: Pointer, y: Pointer, sizes: Any, status: Pointer
    ) -> None:
        """An item is one index of one outer position."""
        extent, count, inner = sizes
        outer, position = first // count, first % count
        for item in range(first, last):
            offset = resolve(indices + position, 0, ((extent, inner),), status)
            if offset < 0:
                return
            for start in range(0, inner, lanes):
                i = min(start, inner - lanes)
                store(y + (item * inner + i), load(x + (outer * extent * inner + offset + i), lanes))
            position += 1
            if position == count:
                outer, position = outer + 1, 0

    return kernel
