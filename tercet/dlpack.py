"""Exchanges arrays with other libraries through DLPack, without a copy."""

import ctypes
import math
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from tercet import dtypes, registry
from tercet.errors import InputError
from tercet.memory import DeviceArray
from tercet.tensor import Shape, dense_strides

CPU = 1
_PINNED = 3
_VERSION = (1, 0)
_READ_ONLY = 1
# As a stream: the consumer sees to the order of work by itself.
_UNORDERED = -1
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TYPES = {
    (4 if dtype == dtypes.BFLOAT16 else _CODES[dtype.kind], 8 * dtype.itemsize): dtype
    for dtype in (*dtypes.ARITHMETIC, np.dtype(np.complex64), np.dtype(np.complex128))
}
_CODE_OF = {dtype: code for (code, _), dtype in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))
    flags = 0
    name, used_name = b"dltensor", b"used_dltensor"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )
    name, used_name = b"dltensor_versioned", b"used_dltensor_versioned"


def _capsule_function(name: str, result: Any) -> Any:
    # A prototype of our own, because other libraries set the types of those in `ctypes.pythonapi`.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)
_rename = _capsule_function("PyCapsule_SetName", ctypes.c_int)


def _contents(capsule: object) -> _Managed | _Versioned:
    for kind in (_Versioned, _Managed):
        if _is_named(capsule, kind.name):
            return kind.from_address(_pointer(capsule, kind.name))
    raise InputError(f"a {type(capsule).__name__} is no DLPack array, or is a capsule that has been used")


def array_at(
    address: int,
    shape: Shape,
    dtype: np.dtype,
    strides: Shape | None = None,
    owner: object = None,
    read_only: bool = False,
) -> np.ndarray:
    """A NumPy array over memory that `owner` keeps alive. Making it reads nothing."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, read_only),
        "shape": shape,
        "typestr": f"|V{dtype.itemsize}",
        "strides": strides and tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def _capsule_of(producer: Any) -> object:
    try:
        on_host = producer.__dlpack_device__()[0] in (CPU, _PINNED)
        stream = {} if on_host else {"stream": _UNORDERED}
        try:
            return producer.__dlpack__(max_version=_VERSION, **stream)
        except TypeError:
            return producer.__dlpack__(**stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"a {type(producer).__name__} cannot be shared through DLPack: {error}") from None


def borrow(source: Any) -> np.ndarray | DeviceArray:
    """A view of an array or a capsule. Whoever uses a device array first waits for its `producer`."""
    producer = source if hasattr(source, "__dlpack__") else None
    capsule = source if producer is None else _capsule_of(producer)
    managed = _contents(capsule)
    if isinstance(managed, _Versioned) and managed.version[0] != _VERSION[0]:
        raise InputError(f"DLPack {managed.version[0]} is not supported")
    tensor = managed.tensor
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not supported")
    _rename(capsule, managed.used_name)
    if managed.deleter:
        weakref.finalize(
            managed, _Deleter(_address_of(managed.deleter)), ctypes.addressof(managed)
        ).atexit = False
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    strides = _unless_row_major(shape, tuple(tensor.strides[: tensor.ndim])) if tensor.strides else None
    if tensor.device_type in (CPU, _PINNED):
        return array_at(address, shape, dtype, strides, managed, bool(managed.flags & _READ_ONLY))
    memory = registry.memory_for_dlpack(tensor.device_type, tensor.device_id)
    return DeviceArray(memory, shape, dtype, address, managed, strides, producer)


def _address_of(function: Any) -> int:
    """A field of a structure refers to the structure, which a finalizer of that structure must not."""
    return ctypes.c_size_t.from_buffer_copy(function).value


def _unless_row_major(shape: Shape, strides: Shape) -> Shape | None:
    row_major = dense_strides(shape, tuple(range(len(shape))))
    return (
        None if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major)) else strides
    )


def device_of(array: np.ndarray | DeviceArray) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        return CPU, 0
    if array.memory.dlpack_type is None:
        raise BufferError(f"memory on {array.memory.device_type} cannot be shared through DLPack")
    return array.memory.dlpack_type, array.memory.device_id


def lend(array: np.ndarray | DeviceArray, max_version: tuple[int, int] | None) -> object:
    """A capsule that keeps the array alive."""
    if array.dtype not in _CODE_OF:
        raise BufferError(f"{dtypes.name_of(array.dtype)} cannot be shared through DLPack")
    device = device_of(array)
    # NumPy makes the capsule, so its deleter is C, and safe on any thread and while Python exits.
    plain = dtypes.bits_of(array.dtype) if array.dtype == dtypes.BFLOAT16 else array.dtype
    if isinstance(array, np.ndarray):
        stand_in = array.view(plain)
    else:
        stand_in = array_at(array.address, array.shape, plain, array.strides, array)
    capsule = stand_in.__dlpack__(max_version=max_version) if max_version else stand_in.__dlpack__()
    tensor = _contents(capsule).tensor
    tensor.code, (tensor.device_type, tensor.device_id) = _CODE_OF[array.dtype], device
    if isinstance(array, DeviceArray):
        tensor.data = array.address
    return capsule
