"""Shared by the tests of runs on CUDA: device values, counts, and another library's arrays."""

import contextlib

import numpy as np
from support import ON_HARDWARE, model, normal

from gpu_ep.devices.discovery import open_device
from gpu_ep.devices.emulated import counting
from tercet import OrtValue, dlpack, registry
from tercet.memory import DeviceArray

DEVICE = "cuda" if ON_HARDWARE else "emulated_cuda"
W = normal(8)
SHIFT = model("g (float[N,8] x) => (float[N,8] y) { y = Add(x, w) }", w=W)
same = np.testing.assert_array_equal


def on_device(array):
    return OrtValue.ortvalue_from_numpy(array, DEVICE)


def device_of(session):
    return session._providers[0].device


@contextlib.contextmanager
def expecting(**wanted):
    """Checks some of `gpu_ep.devices.emulated.Counts`, which only the emulator keeps."""
    with counting() as counts:
        yield
    if not ON_HARDWARE:
        assert {name: getattr(counts, name) for name in wanted} == wanted


class Foreign:
    """A view of another library's array, which that library fills on a stream of its own."""

    def __init__(self, array, view=..., shift=0):
        """The array lies `shift` bytes into its allocation."""
        self.device, self._whole = open_device(0, emulate=not ON_HARDWARE), array
        self._storage = on_device(np.zeros(array.nbytes + shift, np.uint8))
        self._start, viewed = self._storage.data_ptr() + shift, array[view]
        self.address = self._start + viewed.ctypes.data - array.ctypes.data
        strides = tuple(stride // array.itemsize for stride in viewed.strides)
        memory = registry.memory_named(DEVICE, 0)
        self._view = DeviceArray(memory, viewed.shape, array.dtype, self.address, self._storage, strides)
        self._sources = []
        self.queue_fill(array)

    def queue_fill(self, array):
        # Freeing an earlier source would wait for every stream.
        self._sources.append(on_device(array))
        self.device.copy(self._start, self._sources[-1].data_ptr(), array.nbytes)

    def whole(self):
        array = np.empty_like(self._whole)
        self.device.download(array, self._start)
        return array

    def __dlpack_device__(self):
        return dlpack.device_of(self._view)

    def __dlpack__(self, stream=None):
        if stream != -1:
            self.device.order(self.device.stream, stream or 1)
        return dlpack.lend(self._view, None)
