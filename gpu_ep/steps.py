"""What a schedule yields: kernel launches, library calls and memsets, on tensors that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_ep.descriptors import Descriptor
from tercet.tensor import Tensor

WARP = 32
THREADS = 256
VECTOR_BYTES = 16
SECTOR_BYTES = 32
# Indices are 32-bit below this. The margin is for threads and windows that start just past the end.
NARROW_LIMIT = (1 << 31) - (1 << 24)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Kernel(NamedTuple):
    """Names the kernel that `gpu_ep.kernels.<module>.<factory>(**structure)` returns."""

    module: str
    factory: str
    structure: tuple[tuple[str, Hashable], ...]

    @staticmethod
    def of(module: str, factory: str, **structure: Hashable) -> Kernel:
        """The repr of `structure` is part of the cache key, so it must tell values apart."""
        return Kernel(module, factory, tuple(sorted(structure.items())))

    @property
    def entry(self) -> str:
        return f"{self.module}_{self.factory}"


@dataclass(frozen=True)
class Fixed:
    """An argument that is compiled in. Operators and intrinsics see the value itself."""

    value: Hashable


@dataclass(frozen=True)
class Divisor:
    """A positive argument that `//`, `%` and `divmod` divide by with a multiplication and a shift.

    Everywhere else, a kernel can use it as the index that it is.
    """

    value: int

    def magic(self, bits: int) -> tuple[int, int]:
        """(m, s) such that n // value == ((n * m >> bits) + n) >> s for 0 <= n < 2 ** (bits - 1)."""
        shift = (self.value - 1).bit_length()
        return (((1 << shift) - self.value) << bits) // self.value + 1, shift


class View(NamedTuple):
    """An argument for the intrinsics `read` and `write`. Strides count elements."""

    pointer: Tensor
    strides: tuple[int | Fixed, ...]
    # From one lane of a pack to the next: 1, or 0 to repeat one element.
    step: Fixed = Fixed(1)


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


@dataclass(frozen=True)
class Launch:
    """A kernel and its arguments, whose types are those of its parameters.

    Tensor: a pointer to its first element. int: an index. float: a float32. NumPy scalar: a number of its
    type. `Divisor`, `Fixed`, None, and tuples or named tuples of all these: themselves.
    """

    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Any, ...]

    @staticmethod
    def over(count: int, kernel: Kernel, *arguments: Any) -> Launch:
        """At least `count` threads, numbered by `thread_index()`."""
        return Launch(kernel, (ceil_div(count, THREADS),), (THREADS,), arguments)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves(self.arguments) if isinstance(leaf, Tensor)]

    @property
    def index_bits(self) -> int:
        """64 if a buffer, an integer argument or the number of threads is too large for 32."""
        sizes = [math.prod(self.grid) * math.prod(self.block)]
        sizes += [tensor.buffer.nbytes // tensor.dtype.itemsize for tensor in self.tensors]
        numbers = [leaf.value if isinstance(leaf, Divisor) else leaf for leaf in leaves(self.arguments)]
        sizes += [abs(number) for number in numbers if isinstance(number, int)]
        return 32 if max(sizes) < NARROW_LIMIT else 64


@dataclass(frozen=True)
class Memset:
    """Sets every byte of a dense tensor."""

    y: Tensor
    byte: int = 0

    @property
    def tensors(self) -> list[Tensor]:
        return [self.y]


@dataclass(frozen=True)
class LibraryCall:
    """Writes y, from the operands that the descriptor lists."""

    descriptor: Descriptor
    operands: tuple[Tensor, ...]
    y: Tensor
    # The steps that give the same y, should the library decline the descriptor.
    otherwise: Callable[[], list[Step]] | None = None
    # Steps that follow the call only if the library takes it.
    afterwards: tuple[Step, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.operands, self.y]


Step = Launch | Memset | LibraryCall
