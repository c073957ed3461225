"""The types of values. At run time a sequence is a list, a map is a dict, and an empty optional is None."""

from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir


@dataclass
class MapType:
    """The IR has no map type. Its maps hold scalars, which is all that ONNX's operators use."""

    key: ir.DataType
    dtype: ir.DataType
    denotation: str | None = None

    @property
    def elem_type(self) -> ir.TensorType:
        return ir.TensorType(self.dtype)


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def type_name(kind: Any) -> str:
    """As ONNX Runtime writes it."""
    if isinstance(kind, MapType):
        return f"map({kind.key.name.lower()},{type_name(kind.elem_type)})"
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({type_name(kind.elem_type)})"
    return f"tensor({kind.dtype.name.lower()})" if isinstance(kind, ir.TensorType) else "unknown"


def holds_map(proto: onnx.TypeProto) -> bool:
    which = proto.WhichOneof("value")
    return which == "map_type" or (which in _WRAPPERS and holds_map(getattr(proto, which).elem_type))


_WRAPPERS: dict[Any, Any] = {"sequence_type": ir.SequenceType, "optional_type": ir.OptionalType}


def type_from_proto(proto: onnx.TypeProto) -> Any:
    """None if the type is not known in full."""
    which = proto.WhichOneof("value")
    if which == "tensor_type" and proto.tensor_type.elem_type:
        return ir.TensorType(ir.DataType(proto.tensor_type.elem_type))
    if which == "map_type" and (held := type_from_proto(proto.map_type.value_type)):
        return MapType(ir.DataType(proto.map_type.key_type), held.dtype)
    if which in _WRAPPERS and (held := type_from_proto(getattr(proto, which).elem_type)):
        return _WRAPPERS[which](held)
    return None


def type_to_proto(kind: Any, shape: ir.Shape | None = None) -> onnx.TypeProto:
    if isinstance(kind, MapType):
        return onnx.helper.make_map_type_proto(int(kind.key), type_to_proto(kind.elem_type))
    if isinstance(kind, ir.SequenceType):
        return onnx.helper.make_sequence_type_proto(type_to_proto(kind.elem_type))
    if isinstance(kind, ir.OptionalType):
        return onnx.helper.make_optional_type_proto(type_to_proto(kind.elem_type))
    extents = None if shape is None else [d if isinstance(d, int) else d.value for d in shape]
    return onnx.helper.make_tensor_type_proto(int(kind.dtype), extents)
