"""Row fusion: grows each reduction into a chain of the maps and reductions that go over the same rows.

It knows no operator. A softmax or a normalisation is caught however the graph spells it, and so are the maps
around it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from tercet.plan.bind import Program
from tercet.plan.lookups import fuse_lookups
from tercet.plan.rows import Stage, along_rows, as_rows, common_shape, reduction_stage
from tercet.primitives import Map, Primitive, Reduce
from tercet.tensor import Buffer, Order, Tensor, collapse

# These bound a fused kernel's registers, shared memory and compile time.
MAX_TENSORS = 20
MAX_STEPS = 160
MAX_REDUCTIONS = 4


@dataclass(eq=False)
class _Entry:
    primitive: Primitive
    reads: set[Buffer]
    writes: set[Buffer]

    @staticmethod
    def of(primitive: Primitive) -> _Entry:
        return _Entry(
            primitive, {t.buffer for t in primitive.reads()}, {t.buffer for t in primitive.writes()}
        )


class _Effects:
    """What some primitives read and write, between them."""

    def __init__(self) -> None:
        self._reads: set[Buffer] = set()
        self._writes: set[Buffer] = set()

    def add(self, entry: _Entry) -> None:
        self._reads |= entry.reads
        self._writes |= entry.writes

    def must_precede(self, entry: _Entry) -> bool:
        return bool(entry.reads & self._writes or entry.writes & self._writes or entry.writes & self._reads)


class _Sequence:
    """A program's primitives in order, and those that read and write each buffer."""

    def __init__(self, program: Program) -> None:
        self.entries = [_Entry.of(primitive) for primitive in program.primitives]
        self.position = {entry: index for index, entry in enumerate(self.entries)}
        self.outputs = {tensor.buffer for tensor in program.outputs}
        self.readers: dict[Buffer, list[_Entry]] = defaultdict(list)
        self.writers: dict[Buffer, list[_Entry]] = defaultdict(list)
        for entry in self.entries:
            self._register(entry)

    def _register(self, entry: _Entry) -> None:
        for buffer in entry.reads:
            self.readers[buffer].append(entry)
        for buffer in entry.writes:
            self.writers[buffer].append(entry)

    def span_of(self, members: Iterable[_Entry]) -> slice:
        positions = [self.position[member] for member in members]
        return slice(min(positions), max(positions) + 1)

    def around(self, members: set[_Entry]) -> tuple[list[_Entry], list[_Entry]] | None:
        """Those among the members that would go before and after them. None if one is needed in between."""
        before, after, own, waiting = [], [], _Effects(), _Effects()
        for entry in self.entries[self.span_of(members)]:
            if entry in members:
                if waiting.must_precede(entry):
                    return None
                own.add(entry)
            elif own.must_precede(entry) or waiting.must_precede(entry):
                waiting.add(entry)
                after.append(entry)
            else:
                before.append(entry)
        return before, after

    def merge(self, members: set[_Entry], fused: Primitive) -> None:
        sides, entry = self.around(members), _Entry.of(fused)
        assert sides is not None
        self.entries[self.span_of(members)] = [*sides[0], entry, *sides[1]]
        self.position = {entry: index for index, entry in enumerate(self.entries)}
        for member in members:
            for buffer in member.reads:
                self.readers[buffer].remove(member)
            for buffer in member.writes:
                self.writers[buffer].remove(member)
        self._register(entry)


def fuse_rows(program: Program) -> Program:
    """Replace each chain of two or more primitives with one `Rows`."""
    sequence = _Sequence(program)
    for entry in list(sequence.entries):
        seed = reduction_stage(entry.primitive) if entry in sequence.position else None
        if seed and seed[1] > 1:
            chain = _Chain(sequence, entry, *seed)
            chain.grow()
            if len(chain.stages) > 1:
                sequence.merge(set(chain.stages), chain.fused())
    return fuse_lookups(replace(program, primitives=[entry.primitive for entry in sequence.entries]))


class _Chain:
    def __init__(self, sequence: _Sequence, seed: _Entry, stage: Stage, length: int) -> None:
        self.stages = {seed: stage}
        self._sequence, self._length, self._size = sequence, length, stage.y.size

    def grow(self) -> None:
        # A primitive that fails may fit later, once another that it depends on has joined.
        while any(self._join(entry) for entry in self._neighbours()):
            pass

    def fused(self) -> Primitive:
        sequence = self._sequence

        def is_needed(buffer: Buffer) -> bool:
            readers = sequence.readers[buffer]
            return buffer in sequence.outputs or not readers or any(r not in self.stages for r in readers)

        stages = [self.stages[entry] for entry in sorted(self.stages, key=sequence.position.__getitem__)]
        return as_rows(stages, self._length, is_needed)

    def _neighbours(self) -> list[_Entry]:
        sequence = self._sequence
        found = {writer for entry in self.stages for b in entry.reads for writer in sequence.writers[b]}
        found.update(reader for entry in self.stages for b in entry.writes for reader in sequence.readers[b])
        return sorted(found - self.stages.keys(), key=sequence.position.__getitem__)

    def _join(self, entry: _Entry) -> bool:
        for stage in self._alignments(entry):
            stages = {**self.stages, entry: stage}
            if self._can_fuse(list(stages.values())) and self._sequence.around(set(stages)):
                self.stages = stages
                return True
        return False

    def _alignments(self, entry: _Entry) -> Iterator[Stage]:
        """The ways in which a primitive might go over this chain's rows."""
        primitive = entry.primitive
        if reduction := reduction_stage(primitive):
            if (reduction[0].y.size, reduction[1]) == (self._size, self._length):
                yield reduction[0]
        elif isinstance(primitive, Map) and primitive.y.size in (self._size, self._size // self._length):
            walks = [tensor for stage in self.stages.values() for tensor in (*stage.operands, stage.y)]
            links = [
                (t, w) for t in (primitive.y, *primitive.operands) for w in walks if t.buffer is w.buffer
            ]
            for order in dict.fromkeys(_order_like(own, walk, primitive.y.order) for own, walk in links):
                y, *operands = (tensor.permute(order) for tensor in (primitive.y, *primitive.operands))
                if y.size < self._size:
                    y, *operands = (along_rows(tensor, self._length) for tensor in (y, *operands))
                yield Stage(primitive, tuple(operands), y)

    def _transposes(self, tensors: list[Tensor], made: Iterable[Buffer]) -> bool:
        """Whether the tensors lie across one another, which is work for tiles.

        A copy that only lines up a reduction's input does not count, because fusing does away with it.
        """
        readers, outputs = self._sequence.readers, self._sequence.outputs
        alone = (buffer for buffer in made if buffer not in outputs and len(readers[buffer]) == 1)
        vanishing = {buffer for buffer in alone if reduction_stage(readers[buffer][0].primitive)}
        return len({_grain(tensor) for tensor in tensors if tensor.buffer not in vanishing} - {None}) > 1

    def _can_fuse(self, stages: list[Stage]) -> bool:
        made = {stage.y.buffer: _walk(stage.y) for stage in stages}
        operands = [tensor for stage in stages for tensor in stage.operands]
        for tensor in (tensor for tensor in operands if tensor.buffer in made):
            if len(self._sequence.writers[tensor.buffer]) > 1 or _walk(tensor) != made[tensor.buffer]:
                return False
        outside = {(tensor.buffer, _walk(tensor)) for tensor in operands if tensor.buffer not in made}
        primitives, tensors = [stage.primitive for stage in stages], operands + [stage.y for stage in stages]
        positions = sum(isinstance(p, Reduce) and p.kind.startswith("arg") for p in primitives)
        return (
            len(made) == len(stages)
            and len(outside) + len(made) <= MAX_TENSORS
            and sum(len(p.formula.steps) for p in primitives if isinstance(p, Map)) <= MAX_STEPS
            and sum(not isinstance(p, Map) for p in primitives) + positions <= MAX_REDUCTIONS
            and common_shape(tensors, self._length) is not None
            and not self._transposes(tensors, made)
        )


def _walk(tensor: Tensor) -> Hashable:
    """Equal for two views of a buffer if row-major order meets the same elements in both."""
    extents, (steps,) = collapse(tensor.shape, tensor.strides)
    return tensor.dtype, tensor.offset, extents, steps


def _grain(tensor: Tensor) -> int | None:
    """How far apart neighbours in memory are in row-major order. None for a tensor that is broadcast."""
    extents, (steps,) = collapse(tensor.shape, tensor.strides)
    if not steps or 0 in steps:
        return None
    return math.prod(extents[min(range(len(steps)), key=lambda axis: abs(steps[axis])) + 1 :])


def _order_like(tensor: Tensor, walk: Tensor, otherwise: Order) -> Order:
    """The order of axes that goes through a tensor as `walk` does. Those that it repeats along come last."""
    extents, (steps,) = collapse(walk.shape, walk.strides)

    def place(axis: int) -> tuple[int, int]:
        stride = abs(tensor.strides[axis])
        spans = (i for i, step in enumerate(steps) if abs(step) <= stride < abs(step) * extents[i])
        return next(spans, len(steps)), -stride

    return tuple(sorted(otherwise, key=place))
