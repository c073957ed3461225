"""Buffers on an Intel GPU, which OrtValue and IOBinding call the device `intel_gpu`."""

import itertools
from typing import Any

import numpy as np

from ov_ep import runtime
from ov_ep.translate import shareable
from tercet.errors import InputError
from tercet.memory import DeviceArray, DeviceMemory
from tercet.tensor import MAX_BYTES, Shape

# OpenCL buffers have no address, so each gets a range of numbers to itself.
_addresses = itertools.count(MAX_BYTES, MAX_BYTES)


def host_tensor(array: np.ndarray) -> Any:
    """It shares the array's memory, and does not keep it alive."""
    return runtime.openvino().Tensor(shareable(array), shared_memory=True)


class GpuMemory(DeviceMemory):
    """The device's default context, in which every model for it is compiled."""

    device_type = "intel_gpu"

    def __init__(self, device: str) -> None:
        self.device_id = int(device.partition(".")[2] or 0)
        self._context = runtime.core().get_default_context(device)

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        if dtype.kind not in "biuf" or not dtype.isbuiltin == 1:
            raise InputError(f"a tensor of {dtype.name} cannot be on {self.device_type}")
        ov = runtime.openvino()
        try:
            tensor = self._context.create_tensor(ov.Type(dtype), ov.Shape(list(shape)), {})
        except RuntimeError as error:
            raise MemoryError(runtime.cause_of(error)) from None
        return DeviceArray(self, shape, dtype, next(_addresses), tensor)

    def write(self, target: DeviceArray, source: np.ndarray) -> None:
        if source.size:
            target.owner.copy_from(host_tensor(source))

    def read(self, source: DeviceArray) -> np.ndarray:
        array = np.empty(source.shape, source.dtype)
        if array.size:
            source.owner.copy_to(host_tensor(array))
        return array

    def copy(self, target: DeviceArray, source: DeviceArray) -> None:
        if source.nbytes:
            source.owner.copy_to(target.owner)
