"""A device with no GPU: kernels run on the PTX emulator, and library calls in NumPy."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_ep import emulator
from gpu_ep.compiler import CompiledKernel
from gpu_ep.descriptors import Descriptor
from gpu_ep.devices import numpy_library
from gpu_ep.devices.base import Command, Device, Gate, OutOfMemoryError, Routine, Span
from gpu_ep.devices.emulated_streams import Stream, advance_all, stream_with
from tercet.errors import ProviderError

# Those of an H100, so that schedules choose as they would there.
SM_COUNT = 132
MEMORY_BYTES = 80 << 30
# What a pinned array holds while a copy to it is under way.
_UNDEFINED_BYTE = 0xA5

# All emulated devices are streams of one GPU.
_memory = emulator.Memory()
_running = Gate()


class LaunchRecord(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    stats: emulator.Stats


@dataclass
class Counts:
    """Kernels, library calls and copies are counted when they run, whether or not a graph holds them."""

    kernels: int = 0
    library_calls: int = 0
    memsets: int = 0
    captures: int = 0
    replays: int = 0
    uploads: int = 0
    downloads: int = 0
    device_copies: int = 0
    # Times that the host waited for the device.
    waits: int = 0
    allocations: int = 0

    @property
    def launches(self) -> int:
        return self.kernels + self.library_calls


_records: ContextVar[list[LaunchRecord] | None] = ContextVar("records", default=None)
_counts: ContextVar[Counts | None] = ContextVar("counts", default=None)


@contextlib.contextmanager
def _observing(variable: ContextVar, observer: Any) -> Iterator[Any]:
    token = variable.set(observer)
    try:
        yield observer
    finally:
        variable.reset(token)


def recording() -> contextlib.AbstractContextManager[list[LaunchRecord]]:
    """Collects the launches that this thread makes on emulated devices, with their memory traffic."""
    return _observing(_records, [])


def counting() -> contextlib.AbstractContextManager[Counts]:
    """Counts what this thread asks of emulated devices."""
    return _observing(_counts, Counts())


def _count(name: str) -> None:
    if counts := _counts.get():
        setattr(counts, name, getattr(counts, name) + 1)


@functools.cache
def program_of(kernel: CompiledKernel) -> emulator.Program:
    return emulator.parse(kernel.ptx)


class EmulatedDevice(Device):
    """Work runs only once something waits for it."""

    type_name = "emulated_cuda"
    sm_count = SM_COUNT
    memory = _memory

    def __init__(self, memory_bytes: int = MEMORY_BYTES) -> None:
        super().__init__()
        self.memory_bytes = memory_bytes
        self.pinned: dict[int, np.ndarray] = {}
        self._stream = Stream()
        self.stream = self._stream.handle
        self._graph: list[Command] | None = None
        self._spoilt_by: str | None = None
        # The pinned arrays that the graph being captured reads, and those that it writes.
        self._graph_reads: list[np.ndarray] = []
        self._graph_writes: list[np.ndarray] = []
        # Those that queued copies have yet to read.
        self._unread: list[np.ndarray] = []

    def _queue(self, counted_as: str | None, function: Callable[..., object], *arguments: Any) -> None:
        def command() -> None:
            if counted_as:
                _count(counted_as)
            function(*arguments)

        (self._stream.queue if self._graph is None else self._graph.append)(command)

    def _immediate(self, action: str) -> None:
        if self._graph is not None:
            self._spoilt_by = f"cannot {action} while a graph is being captured"
            raise ProviderError(self._spoilt_by)

    def allocate(self, nbytes: int) -> int:
        self._immediate("allocate")
        if nbytes + sum(list(self.allocations.values())) > self.memory_bytes:
            raise OutOfMemoryError(f"the emulated GPU is out of memory: cannot allocate {nbytes} bytes")
        _count("allocations")
        with _running:
            return self.memory.allocate(nbytes)

    def free(self, address: int) -> None:
        _release(self.memory.free, address)

    def allocate_pinned(self, nbytes: int) -> int:
        self._immediate("pin memory")
        _count("allocations")
        array = np.full(nbytes, _UNDEFINED_BYTE, np.uint8)
        self.pinned[array.ctypes.data] = array
        return array.ctypes.data

    def free_pinned(self, address: int) -> None:
        _release(self.pinned.pop, address)

    def _pinned_bytes(self, array: np.ndarray) -> np.ndarray:
        """The array's bytes, through a view that does not keep them pinned."""
        for address, block in list(self.pinned.items()):
            if 0 <= (start := array.ctypes.data - address) <= block.size - array.nbytes:
                return block[start : start + array.nbytes]
        self._immediate("copy pageable memory")
        raise ProviderError("a queued copy needs pinned host memory")

    def _require_pinned(self, host: np.ndarray) -> None:
        if not any(host.base is block for block in list(self.pinned.values())):
            raise emulator.OutOfBoundsError("a copy uses pinned memory that has been freed")

    def _queue_using(self, reads: list[np.ndarray], writes: list[np.ndarray], work: Command) -> None:
        """Queues work during which the host must leave these pinned arrays alone."""
        if self._graph is not None:
            self._graph_reads += reads
            self._graph_writes += writes
            work()
            return
        before = [host.copy() for host in reads]
        self._unread += reads
        for host in writes:
            if not any(np.may_share_memory(host, unread) for unread in self._unread):
                host[:] = _UNDEFINED_BYTE

        def check() -> None:
            if not all(map(np.array_equal, reads, before)):
                raise emulator.RaceError("pinned memory was changed before its copy to the device had run")

        self._queue(None, check)
        work()

    def upload_pinned(self, address: int, array: np.ndarray) -> None:
        host = self._pinned_bytes(array)

        def upload() -> None:
            self._require_pinned(host)
            self.memory.write(address, host)

        self._queue_using([host], [], lambda: self._queue("uploads", upload))

    def download_pinned(self, array: np.ndarray, address: int) -> None:
        host = self._pinned_bytes(array)

        def download() -> None:
            self._require_pinned(host)
            host[:] = self.memory.read(address, host.size)

        self._queue_using([], [host], lambda: self._queue("downloads", download))

    def upload(self, address: int, array: np.ndarray) -> None:
        self._immediate("copy from the host")
        self._queue("uploads", self.memory.write, address, array)
        self.synchronize()

    def download(self, array: np.ndarray, address: int) -> None:
        self._immediate("copy to the host")
        target = array.reshape(-1).view(np.uint8)
        self._queue("downloads", lambda: np.copyto(target, self.memory.read(address, array.nbytes)))
        self.synchronize()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if abs(target - source) < nbytes:
            raise emulator.RaceError("the two sides of a copy overlap")
        self._queue("device_copies", lambda: self.memory.write(target, self.memory.read(source, nbytes)))

    def memset(self, address: int, byte: int, nbytes: int) -> None:
        self._queue("memsets", self.memory.fill, address, byte, nbytes)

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

        return functools.partial(self._queue, "kernels", launch)

    def routine(self, descriptor: Descriptor) -> Routine:
        self._immediate("choose an algorithm")
        numpy_library.check(descriptor)
        return Routine(
            functools.partial(self._queue, "library_calls", numpy_library.run, self.memory, descriptor), 0
        )

    def synchronize(self) -> None:
        self._immediate("synchronise")
        _count("waits")
        self._unread = []
        with _running:
            self._stream.synchronize()

    def synchronize_all(self) -> None:
        self._immediate("synchronise")
        with _running:
            advance_all()
        self.synchronize()

    def order(self, earlier: int, later: int) -> None:
        self._immediate("wait for another stream")
        with _running:
            stream_with(later).follow(stream_with(earlier))

    def capture(self, work: Command) -> Command:
        self._immediate("capture")
        graph = self._graph = []
        reads = self._graph_reads = []
        writes = self._graph_writes = []
        self._spoilt_by = None
        try:
            work()
        finally:
            self._graph, self._graph_reads, self._graph_writes = None, [], []
        # As on a GPU, the capture is lost even if `work` caught the error.
        if self._spoilt_by:
            raise ProviderError(self._spoilt_by)
        _count("captures")
        replay = functools.partial(self._queue, "replays", lambda: [command() for command in graph])
        return functools.partial(self._queue_using, reads, writes, replay)

    def time(self, work: Command) -> float:
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return 1000 * (time.perf_counter() - start)

    def forgetter(self, spans: Sequence[Span]) -> Command:
        def forget() -> None:
            for span in spans:
                self.memory.invalidate(*span)

        return functools.partial(self._queue, None, forget)


def _release(free: Callable[[int], object], address: int) -> None:
    def after_all_work() -> None:
        advance_all()
        free(address)

    _running.soon(after_all_work)
