"""What a plan asks of a device."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpu_ep.compiler import CompiledKernel
from gpu_ep.descriptors import Descriptor

Command = Callable[[], object]


class Span(NamedTuple):
    address: int
    nbytes: int


class Routine(NamedTuple):
    """A library call with its algorithm chosen. `run` takes the addresses of the operands, y and a workspace."""

    run: Callable[..., None]
    workspace_bytes: int


class Device(ABC):
    """One in-order queue of work. One thread uses it at a time, though any may call `free`.

    Failures, running out of memory among them, are raised as ProviderError.
    """

    sm_count: int

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address, a multiple of 256, of undefined memory."""

    @abstractmethod
    def free(self, address: int) -> None: ...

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
    def capture(self, work: Command) -> Command:
        """Records what `work` queues, without running it, and returns what replays it as one graph.

        `work` may not allocate, synchronise or copy to or from the host. A graph keeps no memory alive.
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
        self.nbytes = nbytes
        self.address = device.allocate(max(nbytes, 1))
        # The driver may be gone by the time the interpreter exits, and takes the memory back by itself.
        weakref.finalize(self, device.free, self.address).atexit = False
