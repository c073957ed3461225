"""Who writes and reads each buffer of a program, and how views of one buffer correspond."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tercet.formula import Formula, Term
from tercet.plan.bind import Program
from tercet.primitives import Map, Primitive
from tercet.tensor import Buffer, Tensor


class Dataflow:
    """A program that is being rewritten. Primitives keep their positions, and are told apart by identity."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._outputs = {tensor.buffer for tensor in program.outputs}
        self._places: list[list[Primitive]] = [[] for _ in program.primitives]
        self._positions: dict[int, int] = {}
        self._readers: dict[Buffer, dict[int, Primitive]] = defaultdict(dict)
        self._writers: dict[Buffer, dict[int, Primitive]] = defaultdict(dict)
        for position, primitive in enumerate(program.primitives):
            self._add(position, primitive)

    def _add(self, position: int, primitive: Primitive) -> None:
        self._places[position].append(primitive)
        self._positions[id(primitive)] = position
        for users, tensors in ((self._readers, primitive.reads()), (self._writers, primitive.writes())):
            for tensor in tensors:
                users[tensor.buffer][id(primitive)] = primitive

    def replace(self, old: Iterable[Primitive], new: Sequence[Primitive], at: Primitive) -> None:
        """Puts the new primitives where `at`, one of the old, was."""
        target = self.position(at)
        for primitive in {id(each): each for each in old}.values():
            place = self._places[self._positions.pop(id(primitive))]
            place[:] = [other for other in place if other is not primitive]
            for tensor in (*primitive.reads(), *primitive.writes()):
                for users in (self._readers, self._writers):
                    users[tensor.buffer].pop(id(primitive), None)
        later, self._places[target] = self._places[target], []
        for primitive in new:
            self._add(target, primitive)
        self._places[target] += later

    def program(self) -> Program:
        return replace(self._program, primitives=[each for place in self._places for each in place])

    def position(self, primitive: Primitive) -> int:
        return self._positions[id(primitive)]

    def readers(self, tensor: Tensor) -> list[Primitive]:
        return list(self._readers[tensor.buffer].values())

    def writer(self, tensor: Tensor) -> Primitive | None:
        """The one primitive that writes the tensor's buffer, if there is just one."""
        writers = list(self._writers[tensor.buffer].values())
        return writers[0] if len(writers) == 1 else None

    def is_private(self, tensor: Tensor, readers: Iterable[Primitive]) -> bool:
        """Whether the buffer has one writer, and is of use only to these readers."""
        is_hidden = self._readers[tensor.buffer].keys() <= set(map(id, readers))
        return is_hidden and tensor.buffer not in self._outputs and self.writer(tensor) is not None

    def feeding_map(self, tensor: Tensor, reader: Primitive) -> Map | None:
        """The map that fills the tensor's buffer for this reader alone, which reads it only as this tensor."""
        writer, uses = self.writer(tensor), sum(t.buffer is tensor.buffer for t in reader.reads())
        is_feeding = isinstance(writer, Map) and writer.y.fills_buffer() and uses == 1
        return (
            writer if isinstance(writer, Map) and is_feeding and self.is_private(tensor, [reader]) else None
        )

    def following_map(self, y: Tensor) -> Map | None:
        """The one reader of y, in y's shape, if it is a map that reads y element for element."""
        reader = next(iter(self.readers(y)), None)
        if not isinstance(reader, Map) or not self.is_private(y, [reader]):
            return None
        return seen_as(reader, next(t for t in reader.operands if t.buffer is y.buffer), y)


def same_elements(a: Tensor, b: Tensor) -> bool:
    same_strides = all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides))
    return (a.dtype, a.shape, a.offset) == (b.dtype, b.shape, b.offset) and same_strides


def rearranged(other: Tensor, source: Tensor, target: Tensor) -> Tensor | None:
    """`other`, which has the shape of `source`, transposed and reshaped in the way that takes that to `target`.

    None unless both are views of one whole buffer, and `other` can follow without a copy.
    """
    if same_elements(source, target):
        return other
    if not (source.fills_buffer() and target.fills_buffer() and source.size == target.size):
        return None
    order = target.order
    laid = other.permute(source.order).reshaped(tuple(target.shape[axis] for axis in order))
    return laid and laid.permute([order.index(axis) for axis in range(target.rank)])


def seen_as(primitive: Map, source: Tensor, target: Tensor) -> Map | None:
    """The same map, rearranged so that it reads or writes the buffer of `source` only as `target`."""
    tensors = (primitive.y, *primitive.operands)
    views = [view for tensor in tensors if (view := rearranged(tensor, source, target))]
    if len(views) < len(tensors) or any(
        v.buffer is target.buffer and not same_elements(v, target) for v in views
    ):
        return None
    return replace(primitive, y=views[0], operands=tuple(views[1:]))


def number_in(tensor: Tensor) -> float | None:
    """The value of a constant that repeats one element."""
    repeats = all(extent == 1 or not stride for extent, stride in zip(tensor.shape, tensor.strides))
    return tensor.view((), ()).array().item() if tensor.is_constant and repeats else None


def with_numbers(
    formula: Formula, operands: Sequence[Tensor], leading: Sequence[np.dtype] = ()
) -> tuple[Formula, tuple[Tensor, ...]]:
    """The formula with single numbers written in, and the operands that are left. `leading` inputs come first."""
    numbers = [number_in(operand) for operand in operands]
    left = tuple(operand for operand, number in zip(operands, numbers) if number is None)

    def function(*terms: Term) -> Term:
        given, steps = iter(terms[len(leading) :]), terms[0].steps
        inputs = [
            next(given) if number is None else Formula.constant(number, operand.dtype)(steps=steps)
            for operand, number in zip(operands, numbers)
        ]
        return formula(*terms[: len(leading)], *inputs)

    types = [*leading, *(operand.dtype for operand in left)]
    return (Formula.of(function, types), left) if types else (formula, tuple(operands))
