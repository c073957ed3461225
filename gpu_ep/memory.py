"""Values on a GPU: their memory, their copies, and their order with the work of other libraries."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable

import numpy as np

from gpu_ep.commands import command_for
from gpu_ep.devices.base import DEFAULT_STREAM, Allocation, Device, OutOfMemoryError, Span
from gpu_ep.schedules.context import ALIGNMENT, Context
from gpu_ep.steps import VECTOR_BYTES, LibraryCall
from tercet import registry
from tercet.memory import DeviceArray, DeviceMemory
from tercet.tensor import Buffer, Shape, Tensor, dense_strides

# Sizes are rounded up to this many leading bits, so that values of nearly one size can use each other's blocks.
_SIZE_BITS = 4
_WIDEST_INTEGER = VECTOR_BYTES // 2


class _Pool:
    """Blocks that values have finished with. Allocating and freeing each wait for the whole GPU."""

    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open
        # By size: a block, and whether another library may have work queued on it.
        self.idle: dict[int, list[tuple[Allocation, bool]]] = {}

    def drop(self, below: float = math.inf) -> None:
        for size in [size for size in list(self.idle) if size < below]:
            self.idle.pop(size, None)


class _Lease:
    """A value's hold on a block."""

    __slots__ = ("_block", "_pool", "is_shared")

    def __init__(self, pool: _Pool, block: Allocation) -> None:
        self._pool, self._block, self.is_shared = pool, block, False

    def __del__(self) -> None:
        if self._pool.is_open:
            self._pool.idle.setdefault(self._block.nbytes, []).append((self._block, self.is_shared))


class CudaMemory(DeviceMemory):
    """Each session has one, and `lock` is what its users take turns by."""

    def __init__(
        self, device: Device, device_id: int = 0, pooled: bool = False, user_stream: int | None = None
    ) -> None:
        self.device, self.device_type, self.device_id = device, device.type_name, device_id
        self.dlpack_type = registry.DLPACK_TYPES[self.device_type]
        self.lock = threading.RLock()
        self.user_stream = user_stream
        # A plan has queued work that nothing has waited for yet.
        self.is_busy = False
        self._pool = _Pool(pooled)

    def allocate(self, nbytes: int) -> Allocation:
        try:
            return Allocation(self.device, nbytes)
        except OutOfMemoryError:
            self._pool.drop()
            return Allocation(self.device, nbytes)

    def stop_pooling(self) -> None:
        self._pool.is_open = False
        self._pool.idle = {}

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        nbytes = math.prod(shape) * dtype.itemsize
        unit = max(ALIGNMENT, 1 << max(nbytes.bit_length() - _SIZE_BITS, 0))
        size = max(-(-nbytes // unit), 1) * unit
        with self.lock:
            if idle := self._pool.idle.get(size):
                block, was_shared = idle.pop()
                if was_shared:
                    self.device.synchronize_all()
            else:
                # Values that grow, as a decoder's cache does, would otherwise leave a block of every size.
                self._pool.drop(below=size)
                block = self.allocate(size)
        return DeviceArray(self, shape, dtype, block.address, _Lease(self._pool, block))

    def wrap(self, address: int, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return DeviceArray(self, shape, dtype, address)

    def share(self, array: DeviceArray) -> None:
        if isinstance(array.owner, _Lease):
            array.owner.is_shared = True

    def follow_users(self, arrays: Iterable[DeviceArray]) -> None:
        """Puts what is queued next behind the work that others may have queued on these arrays."""
        streams = set() if self.user_stream is None else {self.user_stream}
        for array in arrays:
            if array.producer is not None:
                self.device.follow(array.producer)
            elif type(array.owner) is not _Lease or array.owner.is_shared:
                # Nothing says which stream, and this one is PyTorch's and CuPy's unless they are told otherwise.
                streams.add(DEFAULT_STREAM)
        for stream in streams:
            self.device.order(stream, self.device.stream)

    def wait_for(self, array: DeviceArray) -> None:
        with self.lock:
            self.follow_users([array])
            self.device.synchronize()

    def finish(self) -> None:
        # Looking first spares a call that has nothing queued the wait for another thread's turn.
        if self.is_busy:
            with self.lock:
                try:
                    self.device.synchronize()
                finally:
                    self.is_busy = False

    def synchronize(self) -> None:
        with self.lock:
            self.device.synchronize_all()

    def write(self, target: DeviceArray, source: np.ndarray) -> None:
        if target.strides is not None:
            dense = self.empty(target.shape, target.dtype)
            self.write(dense, source)
            self.copy(target, dense)
        elif target.nbytes:
            with self.lock:
                self.follow_users([target])
                self.device.upload(target.address, source)

    def read(self, source: DeviceArray) -> np.ndarray:
        source = source if source.strides is None else source.copy()
        array = np.empty(source.shape, source.dtype)
        if array.size:
            with self.lock:
                self.follow_users([source])
                self.device.download(array, source.address)
                self.is_busy = False
        return array

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        if not target.nbytes:
            return
        with self.lock:
            self.follow_users([target, source])
            if target.strides is None and source.strides is None:
                self.device.copy(target.address, source.address, target.nbytes)
            else:
                self._copy_strided(target, source)
            self.device.synchronize()

    def _copy_strided(self, target: DeviceArray, source: DeviceArray) -> None:
        from gpu_ep.schedules.map import copy

        unit = math.gcd(_WIDEST_INTEGER, target.dtype.itemsize, target.address, source.address)
        (y, y_span), (x, x_span) = _as_tensor(target, unit), _as_tensor(source, unit)
        spans = {y.buffer: y_span, x.buffer: x_span}
        for step in copy(x, y, Context(self.device.sm_count)):
            assert not isinstance(step, LibraryCall)
            command_for(step, self.device, spans.__getitem__)()


def _as_tensor(array: DeviceArray, unit: int) -> tuple[Tensor, Span]:
    """The array as integers of `unit` bytes, in a buffer that is as aligned as schedules expect."""
    low, high = array.bounds
    base, parts = low - low % ALIGNMENT, array.dtype.itemsize // unit
    strides = array.strides or dense_strides(array.shape, tuple(range(array.ndim)))
    tensor = Tensor(
        Buffer(high - base),
        np.dtype(f"u{unit}"),
        (*array.shape, parts),
        (*(stride * parts for stride in strides), 1),
        (array.address - base) // unit,
    )
    return tensor, Span(base, high - base)
