"""A call of one kernel, described without compiling it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tercet.dtypes import name_of
from tercet.formula import Formula
from tercet.tensor import Tensor


@dataclass(frozen=True)
class Kernel:
    """A factory in `cpu_ep.kernels`, as "module.function", and the structure to call it with."""

    factory: str
    structure: tuple[tuple[str, Hashable], ...]

    @staticmethod
    def of(factory: str, **structure: Hashable) -> Kernel:
        return Kernel(factory, tuple(structure.items()))


@dataclass(frozen=True)
class Routine:
    """An argument that is the address of a compiled formula. Its operands come after its result.

    `access` says how each lies along a row: "unit" (adjacent), "same" (one value), "strided", or "across"
    (adjacent from row to row instead).
    """

    formula: Formula
    types: tuple[np.dtype, ...]
    access: tuple[str, ...]
    lanes: int


@dataclass(frozen=True)
class Scratch:
    """An argument that points at memory of the thread's own."""

    dtype: np.dtype
    count: int
    # Views of one Scratch share this.
    block: object = field(default_factory=object)

    def as_bytes(self) -> Scratch:
        return Scratch(np.dtype(np.uint8), self.count * self.dtype.itemsize, self.block)


class Status:
    """An argument that points at two int64: whether an index was out of range, and that index."""


STATUS = Status()


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    # Tensors become pointers. The others are Scratch, STATUS, Routine, int, float, and tuples of any of these.
    arguments: dict[str, Any]
    # How many independent work items there are.
    items: int
    # Roughly the processor cycles that all of them take, which decides how many threads pay.
    cycles: float
    # Items are large, so threads take them one at a time and not in runs.
    is_coarse: bool = False

    @functools.cached_property
    def flattened(self) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
        """The arguments' leaves in order, and the signature: each argument's name and kind."""
        leaves: list[Any] = []
        return leaves, tuple(zip(self.arguments, _flatten(self.arguments.values(), leaves)))

    def encode(self, locate: Callable[[Tensor | Scratch | Status | Routine], tuple[int, ...]]) -> list[int]:
        """The arguments as int64 words. A pointer is three: a base, an offset, and a step for each thread."""
        words: list[int] = []
        for leaf in self.flattened[0]:
            if isinstance(leaf, int):
                words.append(leaf)
            else:
                words += (
                    struct.unpack("q", struct.pack("d", leaf)) if isinstance(leaf, float) else locate(leaf)
                )
        return words


def _flatten(values: Iterable[Any], leaves: list[Any]) -> tuple:
    kinds: list[Any] = []
    for value in values:
        if isinstance(value, tuple):
            kinds.append(_flatten(value, leaves))
            continue
        leaves.append(value)
        if isinstance(value, (int, Routine)):
            kinds.append("int")
        elif isinstance(value, float):
            kinds.append("float")
        else:
            kinds.append("*int64" if value is STATUS else "*" + name_of(value.dtype))
    return tuple(kinds)
