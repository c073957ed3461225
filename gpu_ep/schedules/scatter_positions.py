"""The positions of a scatter in the order that threads visit them, as arguments for its kernels.

A slot numbers a destination of one index: an element of y, or a whole slice. A rank numbers the positions
that can meet, in row-major order, so the last duplicate has the highest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpu_ep.schedules.context import widest_pack
from gpu_ep.steps import NARROW_LIMIT, THREADS, Divisor, Fixed, Kernel, Launch, View, ceil_div
from tercet import dtypes
from tercet.primitives import IndexedAxis, Scatter
from tercet.tensor import Tensor, collapse, dense_strides

# Positions that a thread has in flight.
DEPTH = 4

# One for each axis, and a last one for the position's flat number.
Strides = tuple[int | Fixed, ...]


class Axis(NamedTuple):
    """An extent, and how far one step along it moves each thing."""

    extent: int
    update: int
    index: int  # type: ignore[assignment]
    place: int
    slot: int
    rank: int

    @property
    def collides(self) -> bool:
        return not self.place

    @property
    def is_in_slice(self) -> bool:
        return bool(self.place and not self.index)


class Sweep(NamedTuple):
    """`step` neighbouring threads share `span` adjacent positions, and each takes every `step`-th."""

    extents: tuple[Divisor, ...]
    count: int  # type: ignore[assignment]
    step: Divisor
    span: int
    # No position or slot lies beyond this. As an argument, it makes the indices wide enough.
    reach: int


class Part(NamedTuple):
    """One number of an index tuple. With `radices`, it counts through several axes."""

    indices: Tensor
    extent: int
    # What a negative index has added.
    wrap: int
    radices: tuple[Divisor, ...]
    place_strides: tuple[int, ...]
    slot_strides: tuple[int, ...]


class Targets(NamedTuple):
    parts: tuple[Part, ...]
    index_strides: Strides
    place_strides: Strides
    slot_strides: Strides
    rank_strides: Strides
    status: Tensor


class Computed(NamedTuple):
    """Stands in for a pointer to updates that are never stored: offset i is the formula at position start + i."""

    formula: Fixed
    # The type that the result's bits are taken as.
    dtype: Fixed
    operands: tuple[View, ...]
    extents: tuple[Divisor, ...]
    start: int
    # As an argument, it makes the indices wide enough.
    size: int

    @staticmethod
    def of(scatter: Scatter) -> tuple[Computed, int]:
        """Also the widest pack that every operand can be read in."""
        shape, strides = collapse(
            scatter.operands[0].shape, *(operand.strides for operand in scatter.operands)
        )
        operands = [
            tensor.view(shape or (1,), steps or (0,)) for tensor, steps in zip(scatter.operands, strides)
        ]
        walked = [operand for operand in operands if operand.strides[-1]]
        outer = [stride for operand in walked for stride in operand.strides[:-1]]
        is_adjacent = all(operand.strides[-1] == 1 for operand in walked)
        lanes = widest_pack([scatter.updates, *walked], operands[0].shape[-1], *outer) if is_adjacent else 1
        views = tuple(
            View(x, tuple(stride or Fixed(0) for stride in x.strides), Fixed(int(x in walked)))
            for x in operands
        )
        types, extents = (
            (Fixed(scatter.prologue), Fixed(scatter.updates.dtype)),
            tuple(map(Divisor, shape[1:])),
        )
        return Computed(*types, views, extents, scatter.updates.offset, math.prod(shape)), lanes


class Source(NamedTuple):
    pointer: Tensor | Computed
    strides: Strides


def integer_for(largest: int) -> np.dtype:
    return dtypes.INT32 if largest < NARROW_LIMIT else dtypes.INT64


def size_of(axes: Iterable[Axis | IndexedAxis]) -> int:
    return math.prod(axis.extent for axis in axes)


@dataclass(frozen=True)
class Positions:
    # From the outermost to the innermost, which counts packs of `lanes` elements.
    axes: tuple[Axis, ...]
    parts: tuple[Part, ...]
    # The axes of y that slots count through, in row-major order.
    slot_axes: tuple[IndexedAxis, ...]
    updates: Tensor
    y: Tensor
    status: Tensor
    lanes: int = 1
    computed: Computed | None = None
    # The widest pack that `computed` can give.
    computed_lanes: int = 0

    @staticmethod
    def of(scatter: Scatter, status: Tensor) -> Positions:
        """In the order in which the updates lie in memory."""
        updates, indices, y, indexed = scatter.updates, scatter.indices, scatter.y, scatter.axes
        if not indexed:
            # No index at all is an index of 0 into an axis of one.
            indices = Tensor.constant(np.zeros(1, np.int64)).broadcast_to((*y.shape, 1))
            indexed = (IndexedAxis(1, 0),)
        walked = [a for a in range(y.rank) if y.shape[a] > 1]

        slotted = [
            IndexedAxis(n, s) if s and i else IndexedAxis(1, 0)
            for n, s, i in zip(y.shape, y.strides, indices.strides)
        ]
        slotted += indexed
        by_stride = tuple(sorted(range(len(slotted)), key=lambda a: -slotted[a].stride))
        dense = dense_strides(tuple(axis.extent for axis in slotted), by_stride)
        slots = [stride if axis.extent > 1 else 0 for axis, stride in zip(slotted, dense)]
        colliding = tuple(1 if stride else extent for extent, stride in zip(y.shape, y.strides))
        ranks = [s if n > 1 else 0 for n, s in zip(colliding, dense_strides(colliding, tuple(range(y.rank))))]
        axes = list(map(Axis, y.shape, updates.strides, indices.strides, y.strides, slots, ranks))

        def part(number: int, group: Sequence[IndexedAxis], slot_strides: Sequence[int]) -> Part:
            shape, place_strides = zip(*group)
            extents, strides = collapse(shape, place_strides, tuple(slot_strides))
            extent, radices = math.prod(extents), tuple(map(Divisor, extents[1:]))
            wrap = extent * scatter.negative_indices
            return Part(indices.select(y.rank, number), extent, wrap, radices, *(s or (0,) for s in strides))

        index_slots = slots[y.rank :]
        parts = [part(n, [axis], [slot]) for n, (axis, slot) in enumerate(zip(indexed, index_slots))]
        parts = [part(0, indexed, index_slots)] if scatter.ravelled else parts
        leaders = (t for t in (updates, indices.select(y.rank, 0)) if all(t.strides[a] for a in walked))
        order = next((tensor.order for tensor in leaders), range(y.rank))
        slot_axes = tuple(slotted[a] for a in by_stride)
        positions = Positions((), tuple(parts), slot_axes, updates, y, status)
        if scatter.prologue:
            computed, lanes = Computed.of(scatter)
            positions = replace(positions, computed=computed, computed_lanes=lanes)
        return positions.along(axes[a] for a in order)

    def along(self, axes: Iterable[Axis]) -> Positions:
        """The same scatter over these axes, merged where they can be."""
        columns = list(zip(Axis(1, 0, 0, 0, 0, 0), *axes))
        extents, strides = collapse(*columns)
        return replace(self, axes=tuple(map(Axis, extents, *strides)) or (Axis(1, 0, 0, 0, 0, 0),))

    def unranked(self) -> Positions:
        """For kernels that ignore ranks, which would keep axes from merging."""
        return self.along(axis._replace(rank=0) for axis in self.axes)

    def of_indices(self) -> Positions:
        """One position for each slice."""
        return self.along(axis for axis in self.axes if not axis.is_in_slice)

    def packed(self, lanes: int | None = None) -> Positions:
        """With the widest packs that alignment allows, unless `lanes` says."""
        *outer, inner = self.axes
        if (inner.update, inner.place, inner.index) != (1, 1, 0):
            return self
        strides = [stride for axis in outer for stride in (axis.update, axis.place)]
        strides += [stride for part in self.parts for stride in part.place_strides]
        lanes = lanes or widest_pack((self.updates, self.y), inner.extent, self.computed_lanes, *strides)
        inner = inner._replace(extent=inner.extent // lanes, update=lanes, place=lanes)
        return replace(self, axes=(*outer, inner), lanes=lanes)

    @property
    def count(self) -> int:
        return size_of(self.axes)

    @property
    def collisions(self) -> int:
        """How many positions can meet."""
        return size_of(axis for axis in self.axes if axis.collides)

    @property
    def row(self) -> int:
        """How many positions lie between two that can meet."""
        inner = max((a + 1 for a, axis in enumerate(self.axes) if axis.collides), default=0)
        return size_of(self.axes[inner:])

    @property
    def slots(self) -> int:
        return size_of(self.slot_axes)

    def _strides(self, field: str) -> Strides:
        """Zeros are compiled in, and so is a tensor that needs no coordinates because it is dense."""
        strides = tuple(getattr(axis, field) for axis in self.axes)
        extents, (merged,) = collapse(tuple(axis.extent for axis in self.axes), strides)
        if len(extents) == 1 and merged[0] in (1, self.lanes):
            return (*(Fixed(0) for _ in strides), Fixed(merged[0]))
        return (*(stride or Fixed(0) for stride in strides), Fixed(0))

    @property
    def source(self) -> Source:
        return Source(self.computed or self.updates, self._strides("update"))

    def launch(self, kernel: Kernel, *arguments: object, step: int = THREADS, rounds: int = 1) -> Launch:
        """Calls kernel(sweep, targets, *arguments), with `rounds` times DEPTH positions for each thread."""
        span = step * DEPTH * rounds
        threads = ceil_div(self.count, span) * step
        reach = max((ceil_div(threads + THREADS, step) + 1) * span, self.slots)
        extents = tuple(Divisor(axis.extent) for axis in self.axes[1:])
        strides = map(self._strides, ("index", "place", "slot", "rank"))
        targets = Targets(self.parts, *strides, self.status)  # type: ignore[call-arg, arg-type]
        return Launch.over(
            threads, kernel, Sweep(extents, self.count, Divisor(step), span, reach), targets, *arguments
        )
