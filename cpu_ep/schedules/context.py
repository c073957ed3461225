"""What schedules share: the thread count, weights packed once, and loop nests."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet.primitives import Primitive
from tercet.tensor import Buffer, Shape, Tensor, collapse


@dataclass
class Context:
    threads: int
    # Runs primitives on constants at once.
    evaluate: Callable[[Sequence[Primitive]], None]
    packed: weakref.WeakKeyDictionary[Buffer, dict[Hashable, Tensor]] = field(
        default_factory=weakref.WeakKeyDictionary
    )


class Axis(NamedTuple):
    """One loop of a nest, with each operand's stride along it."""

    extent: int
    strides: Shape


def loop_nest(shape: Shape, strides: Sequence[Shape], order: Sequence[int]) -> list[Axis]:
    """The fewest loops that walk these axes in this order."""
    extents, steps = collapse(tuple(shape[a] for a in order), *(tuple(s[a] for a in order) for s in strides))
    return [Axis(extent, along) for extent, along in zip(extents, zip(*steps))]


def padded(nest: list[Axis], depth: int, operands: int) -> list[Axis]:
    """At least `depth` loops, so that an extent of 1 does not make another kernel."""
    return [Axis(1, (0,) * operands)] * (depth - len(nest)) + nest


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
