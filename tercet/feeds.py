"""A model's inputs and outputs as users see them, and the check of what users feed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.errors import InputError, UnsupportedError
from tercet.graph.nodes import dtype_of
from tercet.graph.types import MapType, is_tensor, type_name
from tercet.memory import DeviceArray, to_host
from tercet.values import unwrapped


@dataclass(frozen=True)
class NodeArg:
    name: str
    # As ONNX writes it: "tensor(float)".
    type: str
    # A dimension is a number, the name of a free one, or None.
    shape: list[int | str | None]

    @property
    def dtype(self) -> np.dtype:
        return ir.DataType[self.type.rpartition("(")[2].rstrip(")").upper()].numpy()


def declared_shape(value: ir.Value) -> list[int | str | None] | None:
    if value.shape is None:
        return None
    return [(d if d >= 0 else None) if isinstance(d, int) else d.value or None for d in value.shape]


class Feeds:
    """Turns a user's dict into the values that regions take."""

    def __init__(self, inputs: Sequence[ir.Value]) -> None:
        for value in inputs:
            if type_name(value.type) == "unknown" or value.dtype == ir.DataType.UNDEFINED:
                raise UnsupportedError(f"input {value.name!r} has no type, or is sparse")
        self.names = [value.name or "" for value in inputs]
        self._types = [value.type for value in inputs]
        self._shapes = [declared_shape(value) if is_tensor(value) else None for value in inputs]
        self.arguments = [
            NodeArg(name, type_name(kind), shape or [])
            for name, kind, shape in zip(self.names, self._types, self._shapes)
        ]
        # Whether a type and a shape say all there is to check.
        self.are_plain = all(is_tensor(value) and dtype_of(value) != dtypes.STRING for value in inputs)
        for value, shape in zip(inputs, self._shapes):
            value.shape = None if shape is None else ir.Shape(shape)

    def require(self, name: str) -> None:
        if name not in self.names:
            raise InputError(f"the model has no input {name!r}; its inputs are {self.names}")

    def arrays(self, feed: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise InputError(f"the inputs must be a dict from name to array, not {type(feed).__name__}")
        for name in feed:
            self.require(name)
        required = (
            name for name, kind in zip(self.names, self._types) if not isinstance(kind, ir.OptionalType)
        )
        if missing := [name for name in required if name not in feed]:
            raise InputError(f"no value was given for the inputs {missing}")
        return [
            _checked(n, feed.get(n), kind, shape)
            for n, kind, shape in zip(self.names, self._types, self._shapes)
        ]


def _checked(name: str, given: Any, kind: Any, shape: list[int | str | None] | None = None) -> Any:
    if type(given) is not np.ndarray:
        try:
            given = unwrapped(given)
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    if isinstance(kind, ir.OptionalType):
        return None if given is None else to_host(_checked(name, given, kind.elem_type))
    if isinstance(kind, ir.SequenceType | MapType):
        if not isinstance(given, Mapping if isinstance(kind, MapType) else list | tuple):
            raise InputError(f"input {name!r} must be a {type_name(kind)}, and is {type(given).__name__}")
        if isinstance(kind, ir.SequenceType):
            return [to_host(_checked(name, item, kind.elem_type)) for item in given]
        given = dict(given)
        keys = _checked(name, list(given), ir.TensorType(kind.key), [None])
        return dict(zip(keys.tolist(), _checked(name, list(given.values()), kind.elem_type, [None]).tolist()))
    dtype = kind.dtype.numpy()
    array = _as_array(name, given, dtype)
    if shape is not None:
        fixed = [(want, have) for want, have in zip(shape, array.shape) if isinstance(want, int)]
        if len(shape) != array.ndim or any(want != have for want, have in fixed):
            raise InputError(f"input {name!r} must have shape {shape}, and has {list(array.shape)}")
    return array if isinstance(array, DeviceArray) else np.require(array, dtype, requirements=["C", "A", "E"])


def _as_array(name: str, given: Any, dtype: np.dtype) -> np.ndarray | DeviceArray:
    wanted = f"input {name!r} must be {dtypes.name_of(dtype)}"
    if isinstance(given, DeviceArray):
        if given.dtype != dtype:
            raise InputError(f"{wanted}, and is {given.dtype.name}")
        return given
    try:
        array = np.asarray(given, dtypes.STRING if dtype == dtypes.STRING else None)
        if dtype == dtypes.STRING:
            texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError("it holds something other than text")
            return np.array(texts, dtype).reshape(array.shape)
        # Python's numbers have no width of their own, so they take the input's.
        is_plain = isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic)
        if is_plain and (array.dtype.kind in ("biuf" if dtype in dtypes.FLOATS else "biu") or not array.size):
            return np.array(given, dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(f"{wanted}, and cannot be read as that: {error}") from None
    if array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"{wanted}, and is {array.dtype.name if array.dtype != object else type(given).__name__}"
        )
    return array
