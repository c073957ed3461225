"""Strided views of memory that may not exist yet. A layout is nothing more than strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tercet import dtypes
from tercet.errors import require

Shape = tuple[int, ...]
# Axes from the outermost in memory to the innermost.
Order = tuple[int, ...]
# Channels first and channels last, whatever the number of spatial axes.
Layout = Literal["NCHW", "NHWC"]

MAX_BYTES = 1 << 46
# NumPy's limit.
MAX_RANK = 64


def order_of(layout: Layout | None, rank: int) -> Order:
    return (0, *range(2, rank), 1) if layout == "NHWC" and rank >= 3 else tuple(range(rank))


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def collapse(shape: Shape, *strides: Shape) -> tuple[Shape, list[Shape]]:
    """Drop axes of extent 1 and merge neighbours that every operand walks as one. Keeps the axis order."""
    extents: list[int] = []
    steps: list[tuple[int, ...]] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        inner = tuple(operand[axis] for operand in strides)
        if steps and steps[-1] == tuple(step * extent for step in inner):
            extents[-1] *= extent
            steps[-1] = inner
        else:
            extents.append(extent)
            steps.append(inner)
    return tuple(extents), [tuple(step[index] for step in steps) for index in range(len(strides))]


@dataclass(eq=False)
class Buffer:
    """One allocation. A constant has `data`, a C-contiguous array; a plan places all the others."""

    nbytes: int
    data: np.ndarray | None = None


@dataclass(frozen=True)
class Tensor:
    """A view of a buffer. `shape` is always the model's own; `strides` and `offset` count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype, order: Order | None = None) -> Tensor:
        shape = tuple(int(extent) for extent in shape)
        require(all(extent >= 0 for extent in shape), f"the shape {list(shape)} has a negative dimension")
        span = math.prod(max(extent, 1) for extent in shape) * dtype.itemsize
        require(span <= MAX_BYTES, f"a tensor of shape {list(shape)} is too large to allocate")
        strides = dense_strides(shape, order or tuple(range(len(shape))))
        return Tensor(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, strides)

    @staticmethod
    def constant(array: np.ndarray) -> Tensor:
        tensor = Tensor.empty(array.shape, array.dtype)
        tensor.buffer.data = np.require(array, requirements="C")
        return tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_offset(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None

    @property
    def order(self) -> Order:
        """The axis order that the strides are closest to; row-major where they leave a choice."""
        walked = [axis for axis in range(self.rank) if self.shape[axis] > 1 and self.strides[axis]]
        by_stride = iter(sorted(walked, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in walked else axis for axis in range(self.rank))

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the elements are adjacent, in this axis order (row-major by default)."""
        wanted = dense_strides(self.shape, order or tuple(range(self.rank)))
        return self.size == 0 or all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted))

    def fills_buffer(self) -> bool:
        return self.size * self.dtype.itemsize == self.buffer.nbytes and self.is_dense(self.order)

    def whole_buffer(self) -> Tensor:
        return Tensor(self.buffer, self.dtype, (self.buffer.nbytes // self.dtype.itemsize,), (1,))

    def array(self) -> np.ndarray:
        """The values of a constant, without a copy."""
        assert self.buffer.data is not None
        if self.size == 0:
            return np.empty(self.shape, self.dtype)
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        raw = self.buffer.data.reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, self.dtype, raw, self.byte_offset, strides)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def permute(self, axes: Sequence[int]) -> Tensor:
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def unsqueeze(self, axis: int) -> Tensor:
        return self.view(
            (*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:])
        )

    def select(self, axis: int, index: int) -> Tensor:
        kept = [other for other in range(self.rank) if other != axis]
        return self.slice(axis, index, 1).permute(kept)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        strides[axis] *= step if count > 1 else 1
        return self.view(shape, strides, start * self.strides[axis] if count else 0)

    def broadcast_to(self, shape: Shape) -> Tensor:
        lead = len(shape) - self.rank
        require(
            lead >= 0 and all(have in (1, want) for have, want in zip(self.shape, shape[lead:])),
            f"the shape {list(self.shape)} does not broadcast to {list(shape)}",
        )
        strides = [s if have == want else 0 for s, have, want in zip(self.strides, self.shape, shape[lead:])]
        return self.view(shape, [0] * lead + strides)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """The same elements in row-major order under another shape, or None if that needs a copy."""
        if self.size == 0:
            return self.view(shape, dense_strides(shape, tuple(range(len(shape)))))
        extents, (steps,) = collapse(self.shape, self.strides)
        runs = list(zip(extents, steps))
        strides = []
        left, step = 1, 1
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, step = runs.pop()
            if left % extent:
                return None
            strides.append(step)
            left, step = left // extent, step * extent
        return self.view(shape, strides[::-1])

    def components(self) -> Tensor:
        """A complex tensor as real numbers, with a new last axis of two."""
        real = np.dtype(f"f{self.dtype.itemsize // 2}")
        strides = (*(2 * stride for stride in self.strides), 1)
        return Tensor(self.buffer, real, (*self.shape, 2), strides, 2 * self.offset)

    def as_bits(self) -> Tensor:
        """The same bytes as unsigned integers. 16-byte elements gain a last axis of two."""
        narrow = self.components() if self.dtype.itemsize == 16 else self
        return replace(narrow, dtype=dtypes.bits_of(narrow.dtype))
