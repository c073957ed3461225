"""What a plan asks of a device."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpu_ep.compiler import CompiledKernel
from gpu_ep.descriptors import Descriptor
from tercet.dlpack import array_at
from tercet.dtypes import UINT8
from tercet.errors import ProviderError

Command = Callable[[], object]
# CUDA's and DLPack's handle for the legacy default stream.
DEFAULT_STREAM = 1


class OutOfMemoryError(ProviderError):
    """The device, or the share of it that the session may use, is full."""


class Span(NamedTuple):
    address: int
    nbytes: int


class Routine(NamedTuple):
    """A library call with its algorithm chosen. `run` takes the addresses of the operands, y and a workspace."""

    run: Callable[..., None]
    workspace_bytes: int


class Device(ABC):
    """One in-order queue of work. One thread uses it at a time, though any may call `free`.

    Failures are raised as ProviderError, and those of queued work only by a later call that waits.
    """

    # As an OrtValue names it.
    type_name: ClassVar[str]
    sm_count: int
    # The handle of the queue.
    stream: int

    def __init__(self) -> None:
        # The size of each live `Allocation` by address, and the most that they may add up to.
        self.allocations: dict[int, int] = {}
        self.limit: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address, a multiple of 256, of undefined memory. Raises OutOfMemoryError."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Takes effect after the work of every stream."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """The address of host memory that the device can copy to and from while the host does other things."""

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def upload_pinned(self, address: int, array: np.ndarray) -> None:
        """Queues a copy of a pinned array, which must not change until the host has waited."""

    @abstractmethod
    def download_pinned(self, array: np.ndarray, address: int) -> None:
        """Queues a copy to a pinned array, which is undefined until the host has waited."""

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """Copies a C-contiguous array, which may be changed as soon as this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Fills a C-contiguous array, after all earlier work."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def memset(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def launcher(
        self,
        kernel: CompiledKernel,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: tuple[np.generic, ...],
        spans: Sequence[Span],
    ) -> Command:
        """Loads a kernel, and returns what launches it. The kernel stays within `spans`."""

    @abstractmethod
    def routine(self, descriptor: Descriptor) -> Routine:
        """Raises ProviderError if the library declines."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def synchronize_all(self) -> None:
        """Waits for every stream on this GPU."""

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Puts what stream `later` gets from now on behind what stream `earlier` has so far."""

    def follow(self, producer: Any) -> None:
        """Puts later work behind that of the library whose array this is. The library knows its own stream."""
        producer.__dlpack__(stream=self.stream)

    @abstractmethod
    def capture(self, work: Command) -> Command:
        """Records what `work` queues, without running it, and returns what replays it as one graph.

        `work` may not allocate, wait, or copy host memory that is not pinned. A graph keeps no memory alive.
        """

    @abstractmethod
    def time(self, work: Command) -> float:
        """The milliseconds that the device takes over what `work` queues."""

    def forgetter(self, spans: Sequence[Span]) -> Command | None:
        """What marks memory as undefined again, on a device that can tell."""
        return None

    def missing_library(self, kind: type[Descriptor]) -> str | None:
        """Why there are no routines for this kind of descriptor, if there are none."""
        return None


class Allocation:
    """Device memory that is freed when this object is dropped."""

    def __init__(self, device: Device, nbytes: int) -> None:
        if (
            device.limit is not None
            and nbytes + (held := sum(list(device.allocations.values()))) > device.limit
        ):
            raise OutOfMemoryError(
                f"out of memory: gpu_mem_limit is {device.limit} bytes, and the session needs {nbytes} more"
                f" than the {held} that it holds"
            )
        self.nbytes = nbytes
        self.address = device.allocate(max(nbytes, 1))
        device.allocations[self.address] = nbytes
        # The driver may be gone by the time the interpreter exits, and takes the memory back by itself.
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    del device.allocations[address]
    device.free(address)


class PinnedAllocation:
    """Pinned host memory that is freed when this object, and every array over it, is dropped."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = device.allocate_pinned(max(nbytes, 1))
        weakref.finalize(self, device.free_pinned, self.address).atexit = False

    @property
    def array(self) -> np.ndarray:
        return array_at(self.address, (self.nbytes,), UINT8, owner=self)


class Gate:
    """A lock for which finalizers leave their work, because they may run on the thread that holds it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._left: deque[Command] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        self._catch_up()

    def soon(self, action: Command) -> None:
        """Runs the action under the lock: now if it is free, and else when its holder leaves."""
        self._left.append(action)
        self._catch_up()

    def _catch_up(self) -> None:
        while self._left and self._lock.acquire(blocking=False):
            try:
                if self._left:
                    self._left.popleft()()
            finally:
                self._lock.release()
