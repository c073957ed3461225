"""Arrays outside host memory, and what a provider supplies so that users can hold them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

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
        target.memory.copy(target, source.copy() if overlap(target, source) else source)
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


def overlap(a: object, b: object) -> bool:
    """Whether two values may share bytes."""
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
        return max(a_low, b_low) < min(a_high, b_high) and a.memory.location == b.memory.location
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
