"""Moves a tile between a tensor and shared memory in aligned 16-byte packs, whatever the tensor's extents.

A tile is `depths` by `rows` runs of `length` adjacent elements, and starts at element `first` of a `Stream`.
In shared memory it starts at `first % lanes`, so that a pack is aligned on both sides.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from gpu_ep.kernels.arithmetic import add, apply, compare, convert, divide_with_rest
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.intrinsics import device_function, dot, index, inside, load, store, thread_in_block, where
from gpu_ep.kernels.pool_reducers import reinterpreted
from gpu_ep.kernels.pool_windows import scalars, vector, when
from gpu_ep.schedules.pool_arguments import BATCH, TILE_THREADS
from gpu_ep.steps import VECTOR_BYTES
from tercet import dtypes

TURNS = tuple(range(0, BATCH * TILE_THREADS, TILE_THREADS))


@intrinsic
def _copy(
    builder: ir.IRBuilder,
    target: Pointer,
    to: Value,
    source: Pointer,
    at: Value,
    lanes: int,
    wanted: Any = None,
) -> None:
    """Moves the bits of one pack for each lane of `to` and `at`. Every load comes before the first store."""
    word = np.dtype(f"u{min(4, lanes * source.dtype.itemsize)}")

    def words(pointer: Pointer, offset: Value) -> Pointer:
        return reinterpreted(builder, add(builder, pointer, offset), word)

    count = lanes * source.dtype.itemsize // word.itemsize
    packs = [load(builder, words(source, offset), 0, count) for offset in scalars(at)]
    for number, (offset, pack) in enumerate(zip(scalars(to), packs)):
        with when(builder, scalars(wanted)[number : number + 1] if wanted else []):
            store(builder, words(target, offset), 0, pack)


@intrinsic
def _split(builder: ir.IRBuilder, runs: Any, number: Value) -> tuple[Value, Value]:
    """The run that a pack belongs to, and its number within that run."""
    return divide_with_rest(builder, number, runs.packs) if runs else (index(builder, 0), number)


@intrinsic
def _locate(builder: ir.IRBuilder, runs: Any, run: Value, depths: Value, rows: Value) -> tuple[Value, ...]:
    """Whether this tile has the run, and its distance from the first in the tensor and in shared memory."""
    if not runs:
        return convert(builder, 1, dtypes.BOOL), index(builder, 0), index(builder, 0)
    position = divide_with_rest(builder, run, runs.rows)
    exists = apply("and", builder, *(compare("<", builder, *pair) for pair in zip(position, (depths, rows))))
    return exists, dot(builder, position, runs.strides), dot(builder, position, runs.pitches)


@intrinsic
def _counts(builder: ir.IRBuilder, runs: Any, depths: Value, packs: Value) -> tuple[Value, Value]:
    """How many runs and packs to visit. `packs` is the answer for a single run."""
    if not runs:
        return index(builder, 1), packs
    count = apply("mul", builder, depths, runs.rows)
    return count, apply("mul", builder, count, runs.packs)


def stager(dtype: np.dtype) -> Any:
    """A function that copies a tile in, and returns its first element.

    Runs are widened to whole packs, so only the ends of the whole tensor are read one element at a time.
    """
    lanes = VECTOR_BYTES // dtype.itemsize

    @device_function
    def stage(tile: Any, x: Any, runs: Any, first: Any, length: Any, depths: Any, rows: Any) -> Any:
        phase, lowest, limit = first % lanes, (x.begin + lanes - 1) & -lanes, x.end & -lanes
        run_count, pack_count = _counts(runs, depths, (phase + length + lanes - 1) // lanes)
        spare = min(max(first - phase, lowest), limit - lanes)
        for turn in range(thread_in_block(), where(lowest < limit, pack_count, 0), BATCH * TILE_THREADS):
            run, pack = _split(runs, turn + vector(TURNS))
            exists, distance, slot = _locate(runs, run, depths, rows)
            start = first + distance
            at = max(start & -lanes, lowest) + pack * lanes
            wanted = exists & (at < min(start + length, limit))
            _copy(tile, phase + slot - start + at, x.pointer, where(wanted, at, spare), lanes, wanted)
        if (x.begin | x.end) % lanes and thread_in_block() < 2 * lanes:
            edge = thread_in_block() + where(thread_in_block() < lanes, 0, max(limit - lanes, 0))
            for each in range(where((edge < lowest) | (edge >= limit), run_count, 0)):
                is_there, shift, base = _locate(runs, each, depths, rows)
                if is_there & inside(edge - first - shift, length):
                    _copy(tile, phase + base + edge - first - shift, x.pointer, edge, 1)
        return tile + phase

    return stage


def flusher(dtype: np.dtype) -> Any:
    """A function that copies a tile out: whole packs, and then the elements at the ends of each run."""
    lanes = VECTOR_BYTES // dtype.itemsize

    @device_function
    def flush(tile: Any, y: Any, runs: Any, first: Any, length: Any, depths: Any, rows: Any) -> None:
        phase = first % lanes
        run_count, pack_count = _counts(runs, depths, length // lanes)
        for number in range(thread_in_block(), pack_count, TILE_THREADS):
            run, pack = _split(runs, number)
            exists, distance, slot = _locate(runs, run, depths, rows)
            start = first + distance
            step = (-start & (lanes - 1)) + pack * lanes
            if exists & (step <= length - lanes):
                _copy(y.pointer, start + step, tile, phase + slot + step, lanes)
        for number in range(thread_in_block(), run_count * 2 * lanes, TILE_THREADS):
            run, lane = divmod(number, 2 * lanes)
            exists, distance, slot = _locate(runs, run, depths, rows)
            start = first + distance
            head = -start & (lanes - 1)
            tail = max(((start + length) & -lanes) - start, head)
            edge = where(lane < lanes, lane, tail + lane - lanes)
            if exists & (edge < length) & ((lane < head) | (lane >= lanes)):
                _copy(y.pointer, start + edge, tile, phase + slot + edge, 1)

    return flush
