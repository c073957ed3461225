"""What the pooling schedules and their kernels agree on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpu_ep.steps import VECTOR_BYTES, Divisor, Fixed
from tercet import dtypes
from tercet.formula import Formula
from tercet.primitives import Pool
from tercet.tensor import Tensor

# Small blocks, so that an SM has some that load while others compute.
TILE_THREADS = 128
STAGED_BYTES = 20 << 10
# The loads that a thread issues before it uses the first.
BATCH = 4

# A number for each of (image, depth, row, column, channel). In NCHW, each plane is an image of one channel.
Axes = tuple[int | Fixed | Divisor, ...]


@dataclass(frozen=True)
class Reducer:
    kind: str
    p: float = 2.0
    indexed: bool = False
    # The type of 16-bit floats that the kernel gets as their bits.
    half: np.dtype | None = None
    # A tap outside the input must be left out. Otherwise, it may read the nearest element instead.
    masked: bool = False
    # Some windows of an average have a smaller divisor than others.
    counted: bool = False
    prologue: Formula | None = None
    epilogue: Formula | None = None


def reducer_of(pool: Pool) -> tuple[Reducer, Pool]:
    """How to reduce, and the pool with its tensors typed for that."""
    if (
        pool.kind == "max"
        and pool.x.dtype in dtypes.HALVES
        and not (pool.indices or pool.prologue or pool.epilogue)
    ):
        return Reducer("max", half=pool.x.dtype), pool.with_tensors(Tensor.as_bits)
    p, indexed = pool.p if pool.kind == "lp" else 2.0, pool.indices is not None
    return Reducer(pool.kind, p, indexed, prologue=pool.prologue, epilogue=pool.epilogue), pool


def partial_dtype(pool: Pool) -> np.dtype:
    """The type in which one launch hands its results to the next."""
    return pool.x.dtype if pool.kind == "max" and not pool.prologue else dtypes.computed_as(pool.x.dtype)


class Geometry(NamedTuple):
    inputs: Axes
    outputs: Axes
    kernel: Axes
    strides: Axes
    dilations: Axes
    pads: Axes
    # An average divides by the number of taps from the one up to the other.
    counted_begin: Axes
    counted_end: Axes
    x_strides: Axes
    y_strides: Axes
    # The strides in which MaxPool's indices count.
    index_strides: Axes


class Stream(NamedTuple):
    """A dense tensor as the elements from `begin` up to `end` after a pointer that is aligned for packs."""

    pointer: Tensor
    begin: int
    end: int

    @staticmethod
    def of(tensor: Tensor) -> "Stream":
        begin = tensor.byte_offset % VECTOR_BYTES // tensor.dtype.itemsize
        return Stream(replace(tensor, offset=tensor.offset - begin), begin, begin + tensor.size)


class Runs(NamedTuple):
    """Where a tile that is not contiguous has its runs: one for each (depth, row)."""

    rows: Divisor
    # Enough for the longest run, however it is aligned.
    packs: Divisor
    strides: tuple[int, int]
    # The same in shared memory. They differ from the strides by whole packs, so alignment carries over.
    pitches: tuple[int, int]


class Box(NamedTuple):
    """How a tile of a tensor lies in shared memory."""

    pitches: Axes
    # None if the tile is one run.
    runs: Runs | None


class Tiling(NamedTuple):
    shape: Axes
    # The tiles of the output and the patches of a tile, along all but the image axis.
    tiles: Axes
    patches: Axes
    # The patches of a tile in one image.
    patch_count: int
