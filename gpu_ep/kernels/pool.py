"""Pooling over sliding windows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpu_ep.kernels.intrinsics import (
    barrier,
    block_index,
    shared,
    static,
    thread_in_block,
    thread_index,
    unravel,
    where,
)
from gpu_ep.kernels.pool_staging import flusher, stager
from gpu_ep.kernels.pool_windows import (
    COLUMN,
    DEPTH,
    IMAGE,
    ROW,
    offset_of,
    vector,
    window_reader,
    write_patch,
)
from gpu_ep.schedules.pool_arguments import STAGED_BYTES, TILE_THREADS, Reducer
from gpu_ep.steps import VECTOR_BYTES
from tercet import dtypes


def direct(reducer: Reducer, patch: tuple[int, ...] | None, lanes: int) -> Callable[..., None]:
    """A thread reduces a patch of windows for one pack of channels, straight from global memory.

    Neighbouring threads have neighbouring channels, so in NHWC a warp moves whole sectors at any stride.
    """
    read_windows, structure = window_reader(reducer, patch, lanes), static((reducer, patch))
    steps = (1, *(patch or (1, 1, 1)), lanes)

    def kernel(x: Any, targets: Any, geometry: Any, patches: Any, count: Any) -> None:
        if thread_index() < count:
            first, origin = vector(unravel(thread_index(), patches)) * vector(steps), vector((0, 0, 0, 0, 0))
            results = read_windows(
                geometry, x, geometry.x_strides, origin, vector(geometry.inputs) - 1, first
            )
            end = vector(geometry.outputs)
            write_patch(structure, geometry, targets, geometry.y_strides, origin, first, end, results)

    return kernel


def tiled(
    reducer: Reducer,
    patch: tuple[int, ...] | None,
    x_dtype: np.dtype,
    y_dtype: np.dtype,
    slots: int,
    cut: int,
) -> Callable[..., None]:
    """A block computes a tile of outputs: several small planes, a band of rows, or part of such a band.

    It copies the inputs to shared memory, where a thread reduces one patch of windows at a time, and copies
    the outputs back. Global memory thus sees only adjacent packs, however odd the rows or the stride.
    A tile has all of the axes after `cut`, so its elements are adjacent from that axis inwards.
    """
    read_windows, structure = window_reader(reducer, patch, 1), static((reducer, patch))
    stage, flush, flush_indices = stager(x_dtype), flusher(y_dtype), flusher(dtypes.INT64)
    steps, indexed = (1, *(patch or (1, 1, 1)), 1), reducer.indexed
    is_whole, is_in_run = (tuple(int(axis >= first) for axis in range(5)) for first in (cut + 1, cut))
    x_type, y_type, staged = static(x_dtype), static(y_dtype), STAGED_BYTES // x_dtype.itemsize
    y_lanes, index_lanes = VECTOR_BYTES // y_dtype.itemsize, VECTOR_BYTES // dtypes.INT64.itemsize

    def kernel(x: Any, y: Any, indices: Any, geometry: Any, tiling: Any, x_box: Any, y_box: Any) -> None:
        origin = vector(unravel(block_index(), tiling.tiles)) * vector(tiling.shape)
        outputs = vector(geometry.outputs)
        end = where(vector(is_whole), outputs, min(origin + vector(tiling.shape), outputs))
        strides, pads, last = vector(geometry.strides), vector(geometry.pads), vector(geometry.inputs) - 1
        reach = (vector(geometry.kernel) - 1) * vector(geometry.dilations)
        low = min(max(origin * strides - pads, 0), last)
        high = min(max((end - 1) * strides - pads + reach, 0), last)
        # Along the axes that a run covers whole, it also has the elements that no window reads.
        low, high = where(vector(is_whole), 0, low), where(vector(is_whole), last, high)
        counts = where(vector(is_in_run), 1, high - low + 1)
        length = offset_of((high - low) * vector(is_in_run), geometry.x_strides) + 1
        at = x.begin + offset_of(low, geometry.x_strides)
        source = stage(shared(x_type, staged), x, x_box.runs, at, length, counts[DEPTH], counts[ROW])
        barrier()

        corner, values = offset_of(origin, geometry.y_strides), shared(y_type, slots)
        if indexed:
            places = shared("int64", slots)
            targets: Any = (
                values + (y.begin + corner) % y_lanes,
                places + (indices.begin + corner) % index_lanes,
            )
        else:
            targets = (values + (y.begin + corner) % y_lanes,)
        for number in range(thread_in_block(), (end - origin)[IMAGE] * tiling.patch_count, TILE_THREADS):
            first = origin + vector(unravel(number, tiling.patches)) * vector(steps)
            fits = where(vector(is_whole), 1, end - first) > 0
            if fits[DEPTH] & fits[ROW] & fits[COLUMN]:
                results = read_windows(geometry, source, x_box.pitches, low, high, first)
                write_patch(structure, geometry, targets, y_box.pitches, origin, first, end, results)
        barrier()

        counts = where(vector(is_in_run), 1, end - origin)
        length = offset_of((end - origin - 1) * vector(is_in_run), geometry.y_strides) + 1
        flush(values, y, y_box.runs, y.begin + corner, length, counts[DEPTH], counts[ROW])
        if indexed:
            flush_indices(
                places, indices, y_box.runs, indices.begin + corner, length, counts[DEPTH], counts[ROW]
            )

    return kernel
