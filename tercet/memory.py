"""Arrays outside host memory, and what a provider supplies so that users can hold them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tercet.errors import InputError
from tercet.tensor import Shape


@dataclass(eq=False, slots=True)
class DeviceArray:
    memory: DeviceMemory
    shape: Shape
    dtype: np.dtype
    # Of the first element; for a buffer that has no address, any number that no other buffer's bytes have.
    address: int
    # What keeps the memory alive. It is the provider's own buffer, unless the array came from outside.
    owner: Any = None
    # In elements, or None for row-major. Regions see only row-major arrays.
    strides: Shape | None = None
    # The array of another library that this one was taken from through DLPack.
    producer: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """Its lowest address, and one past its highest."""
        if self.strides is None or not self.nbytes:
            return self.address, self.address + self.nbytes
        reaches = [(n - 1) * stride * self.dtype.itemsize for n, stride in zip(self.shape, self.strides)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.address + below, self.address + above + self.dtype.itemsize

    def copy(self) -> DeviceArray:
        result = self.memory.empty(self.shape, self.dtype)
        self.memory.copy(result, self)
        return result


class DeviceMemory(ABC):
    """One device's memory. Its methods are thread-safe, and have finished their work when they return.

    Objects with the same `location` can use each other's arrays.
    """

    # As users name it.
    device_type: str
    device_id: int
    # DLPack's number for this kind of device, if arrays can be exchanged that way.
    dlpack_type: int | None = None

    @property
    def location(self) -> tuple[str, int]:
        return self.device_type, self.device_id

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray: ...

    @abstractmethod
    def write(self, target: DeviceArray, source: np.ndarray) -> None:
        """Copies a C-contiguous array of the same shape and type."""

    @abstractmethod
    def read(self, source: DeviceArray) -> np.ndarray:
        """A new array."""

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        """Between arrays of one shape and type, which do not overlap."""
        self.write(target, self.read(source))

    def wrap(self, address: int, shape: Shape, dtype: np.dtype) -> DeviceArray:
        """A row-major array in memory that the user keeps alive."""
        raise InputError(f"memory on {self.device_type} cannot be given by address; use an OrtValue")

    def share(self, array: DeviceArray) -> None:  # noqa: B027
        """Notes that the array's address is about to reach code that may queue work on it."""

    def wait_for(self, array: DeviceArray) -> None:  # noqa: B027
        """Waits for the work that the array's producer has queued."""

    def finish(self) -> None:  # noqa: B027
        """Waits for the work that regions have left running. Every call to a session ends with this."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits for everything on the device, whoever queued it."""


# Where a result should go: into this array, into a new one in this memory, or for None into a new host array.
Target = DeviceArray | DeviceMemory | None


def to_host(value: Any) -> Any:
    return value.memory.read(value) if type(value) is DeviceArray else value


def assign(target: np.ndarray | DeviceArray, source: np.ndarray | DeviceArray) -> None:
    """Copies between arrays of one shape and type, wherever they are."""
    if isinstance(target, np.ndarray):
        target[...] = to_host(source)
    elif isinstance(source, DeviceArray) and source.memory.location == target.memory.location:
        target.memory.copy(target, source.copy() if any(overlapping([target, source])) else source)
    else:
        target.memory.write(target, np.require(to_host(source), requirements="C"))


def moved(value: Any, memory: DeviceMemory | None) -> Any:
    """The value in this memory, or on the host for None. It is copied only if it is elsewhere."""
    if memory is None:
        return to_host(value)
    if isinstance(value, DeviceArray) and value.memory.location == memory.location:
        return value
    if not isinstance(value, np.ndarray | DeviceArray) or value.dtype.hasobject:
        raise InputError(f"only tensors of numbers can be on {memory.device_type}")
    result = memory.empty(value.shape, value.dtype)
    assign(result, value)
    return result


def overlapping(values: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The positions, the lower first, of each two arrays among these that may share bytes."""
    spans = [(v.memory.location, *v.bounds, i) for i, v in enumerate(values) if type(v) is DeviceArray]
    spans += [(("cpu", 0), *byte_bounds(v), i) for i, v in enumerate(values) if isinstance(v, np.ndarray)]
    unfinished: list[tuple[tuple[str, int], int, int]] = []
    for location, low, high, position in sorted(span for span in spans if span[1] < span[2]):
        unfinished = [earlier for earlier in unfinished if earlier[0] == location and earlier[1] > low]
        for _, _, other in unfinished:
            # Columns of one host array interleave without meeting.
            if type(values[other]) is DeviceArray or np.shares_memory(values[other], values[position]):
                yield min(other, position), max(other, position)
        unfinished.append((location, high, position))
