"""OrtValue: a value on the host or on a device, under ONNX Runtime's API."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import dlpack, dtypes, registry
from tercet.errors import InputError, NodeError
from tercet.memory import DeviceArray, assign, moved, to_host
from tercet.tensor import Shape, Tensor


def element_type_of(given: Any) -> np.dtype:
    """From a NumPy type, or ONNX's number for one."""
    try:
        dtype = ir.DataType(given).numpy() if isinstance(given, int) else np.dtype(given)
        if given is not None and dtype.isnative and ir.DataType.from_numpy(dtype) != ir.DataType.STRING:
            return dtype
    except (TypeError, ValueError):
        pass
    raise InputError(f"{given!r} is not a numeric type of NumPy or ONNX")


def shape_of(given: Sequence[int], dtype: np.dtype) -> Shape:
    try:
        return Tensor.empty([operator.index(extent) for extent in given], dtype).shape
    except (TypeError, NodeError) as error:
        raise InputError(f"{given!r} is not a shape: {error}") from None


def _type_name(value: Any) -> str:
    if isinstance(value, list):
        return f"seq({_type_name(value[0]) if value else 'unknown'})"
    if isinstance(value, dict):
        key, item = (np.asarray(each) for each in next(iter(value.items()), ("", np.float32(0))))
        return (
            f"map({_element_name(key.dtype)},{_type_name(item.astype('f') if item.dtype == float else item)})"
        )
    return "none" if value is None else f"tensor({_element_name(value.dtype)})"


def _element_name(dtype: np.dtype) -> str:
    return ir.DataType.from_numpy(dtype).name.lower()


class OrtValue:
    """Made by the class methods, or by a session. One on the host shares the memory that it was made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise InputError(f"an OrtValue is made from a NumPy array, not a {type(numpy_obj).__name__}")
        element_type_of(numpy_obj.dtype)
        return cls(moved(numpy_obj, registry.memory_named(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        """The same bits as another type of the same size."""
        dtype = element_type_of(onnx_element_type)
        if dtype.itemsize != data.dtype.itemsize:
            raise InputError(f"{data.dtype.name} cannot be read as {dtype.name}, whose size differs")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Its elements are undefined."""
        dtype, memory = element_type_of(element_type), registry.memory_named(device_type, device_id)
        return cls((memory.empty if memory else np.empty)(shape_of(shape, dtype), dtype))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """A view of a PyTorch, CuPy or NumPy array, or of a capsule."""
        array = dlpack.borrow(data)
        if isinstance(array, DeviceArray):
            # The stream that is current now may not be when the value is used.
            array.memory.wait_for(array)
        return cls(array)

    @property
    def _tensor(self) -> np.ndarray | DeviceArray:
        if not self.is_tensor():
            raise InputError(f"this OrtValue holds a {self.data_type()}, not a tensor")
        return self._value

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(item, dict) for item in self._value)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return _type_name(self._value)

    def element_type(self) -> int:
        return int(ir.DataType.from_numpy(self._tensor.dtype))

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return self._value.memory.device_type if isinstance(self._value, DeviceArray) else "cpu"

    def data_ptr(self) -> int:
        tensor = self._tensor
        if isinstance(tensor, np.ndarray):
            return tensor.ctypes.data
        tensor.memory.share(tensor)
        return tensor.address

    def numpy(self) -> np.ndarray:
        """A view of a value on the host, and a copy of one on a device."""
        return to_host(self._tensor)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Overwrites the elements, which stay where they are."""
        target, source = self._tensor, data._tensor if isinstance(data, OrtValue) else unwrapped(data)
        if not isinstance(source, np.ndarray | DeviceArray):
            raise InputError(f"an OrtValue is updated from an array, not a {type(data).__name__}")
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise InputError(f"an OrtValue of {describe(target)} cannot be updated from {describe(source)}")
        require_writable(target, "this OrtValue")
        assign(target, source)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False and isinstance(self._value, DeviceArray):
            raise InputError(f"a value on {self.device_name()} cannot be a NumPy array without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._tensor)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Tercet's work on a value has finished by the time that a user has it, so `stream` need not wait."""
        tensor = self._tensor
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"this value is on {self.device_name()}, and not on device {dl_device}")
            tensor = to_host(tensor)
        elif copy:
            tensor = tensor.copy()
        if isinstance(tensor, DeviceArray):
            if tensor.producer is not None:
                tensor.producer.__dlpack__(stream=stream)
            tensor.memory.share(tensor)
        return dlpack.lend(tensor, max_version)

    def __repr__(self) -> str:
        held = describe(self._value) if self.is_tensor() else self.data_type()
        return f"<OrtValue {held} on {self.device_name()}>"


def unwrapped(given: Any) -> Any:
    """What an OrtValue holds, a view of another library's array, or else the same object."""
    if isinstance(given, OrtValue):
        return given._value
    is_foreign = hasattr(given, "__dlpack_device__") and not isinstance(given, np.ndarray)
    return dlpack.borrow(given) if is_foreign else given


def describe(array: np.ndarray | DeviceArray) -> str:
    return f"{dtypes.name_of(array.dtype)}{list(array.shape)}"


def require_writable(array: np.ndarray | DeviceArray, subject: str) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"{subject} is read-only")
    if array.nbytes and any(n > 1 and not stride for n, stride in zip(array.shape, array.strides or ())):
        raise InputError(f"{subject} is a broadcast view, whose elements share memory")
