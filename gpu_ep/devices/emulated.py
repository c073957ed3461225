"""A device with no GPU: kernels run on the PTX emulator, and library calls in NumPy."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gpu_ep import emulator
from gpu_ep.compiler import CompiledKernel
from gpu_ep.descriptors import Descriptor
from gpu_ep.devices import numpy_library
from gpu_ep.devices.base import Command, Device, Routine, Span
from tercet.errors import ProviderError

# Those of an H100, so that schedules choose as they would there.
SM_COUNT = 132
MEMORY_BYTES = 80 << 30


class LaunchRecord(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    stats: emulator.Stats


_records: ContextVar[list[LaunchRecord] | None] = ContextVar("records", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[LaunchRecord]]:
    """Collects the launches that this thread makes on emulated devices, with their memory traffic."""
    records: list[LaunchRecord] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)


@functools.cache
def program_of(kernel: CompiledKernel) -> emulator.Program:
    return emulator.parse(kernel.ptx)


class EmulatedDevice(Device):
    sm_count = SM_COUNT

    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        self.memory = emulator.Memory()
        self.memory_bytes = memory_bytes
        self.allocations: dict[int, int] = {}
        self._freed: list[int] = []
        self._graph: list[Command] | None = None

    def _queue(self, function: Callable[..., object], *arguments: Any) -> None:
        if self._graph is None:
            self._release()
            function(*arguments)
        else:
            self._graph.append(functools.partial(function, *arguments))

    def _immediate(self, action: str) -> None:
        if self._graph is not None:
            raise ProviderError(f"cannot {action} while a graph is being captured")
        self._release()

    def _release(self) -> None:
        while self._freed:
            self.memory.free(self._freed.pop())

    def allocate(self, nbytes: int) -> int:
        self._immediate("allocate")
        if nbytes + sum(list(self.allocations.values())) > self.memory_bytes:
            raise ProviderError(f"the emulated GPU is out of memory: cannot allocate {nbytes} bytes")
        address = self.memory.allocate(nbytes)
        self.allocations[address] = nbytes
        return address

    def free(self, address: int) -> None:
        # The garbage collector may call this at any moment, so the memory changes only between commands.
        del self.allocations[address]
        self._freed.append(address)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._immediate("copy from the host")
        self.memory.write(address, array)

    def download(self, array: np.ndarray, address: int) -> None:
        self._immediate("copy to the host")
        array.reshape(-1).view(np.uint8)[:] = self.memory.read(address, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._queue(lambda: self.memory.write(target, self.memory.read(source, nbytes)))

    def memset(self, address: int, byte: int, nbytes: int) -> None:
        self._queue(self.memory.fill, address, byte, nbytes)

    def launcher(
        self,
        kernel: CompiledKernel,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: tuple[np.generic, ...],
        spans: Sequence[Span],
    ) -> Command:
        program = program_of(kernel)

        def launch() -> None:
            records = _records.get()
            counted = records is not None
            stats = emulator.launch(
                program, self.memory, grid, block, arguments, extents=spans, count=counted
            )
            if records is not None:
                records.append(LaunchRecord(kernel, grid, block, stats))

        return functools.partial(self._queue, launch)

    def routine(self, descriptor: Descriptor) -> Routine:
        self._immediate("choose an algorithm")
        return Routine(functools.partial(self._queue, numpy_library.run, self.memory, descriptor), 0)

    def synchronize(self) -> None:
        self._immediate("synchronise")

    def capture(self, work: Command) -> Command:
        self._immediate("capture")
        graph = self._graph = []
        try:
            work()
        finally:
            self._graph = None
        return functools.partial(self._queue, lambda: [command() for command in graph])

    def time(self, work: Command) -> float:
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    def forgetter(self, spans: Sequence[Span]) -> Command:
        def forget() -> None:
            for span in spans:
                self._queue(self.memory.invalidate, *span)

        return forget
