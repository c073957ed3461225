"""Facts about the nodes and values of a loaded graph."""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tercet.dtypes import STRING

_ORIGIN = "tercet.origin"


def printable(text: str) -> str:
    """Text from a model, with control characters escaped so that a terminal shows them and no more."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def mark_origin(node: ir.Node, position: int) -> None:
    node.meta[_ORIGIN] = position


def origin_of(node: ir.Node) -> int:
    """The position, in the user's model, of the node that this one is or came from."""
    return node.meta[_ORIGIN]


def label_of(node: ir.Node) -> str:
    if node.name:
        return f"{printable(node.op_type)} node {node.name!r}"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"{printable(node.op_type)} node with output {output!r}"


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    if not isinstance(tensor, ir.StringTensor):
        return tensor.numpy()
    return np.array([item.decode() for item in tensor.string_data()], STRING).reshape(tensor.shape.numpy())


def constant_of(value: ir.Value) -> np.ndarray | None:
    return None if value.const_value is None else value.const_value.numpy()


def set_constant(value: ir.Value, array: np.ndarray) -> None:
    dtype = ir.DataType.STRING if array.dtype == STRING else ir.DataType.from_numpy(array.dtype)
    value.const_value = ir.Tensor(array, dtype, name=value.name)
    value.type, value.shape = ir.TensorType(dtype), ir.Shape(array.shape)


def dtype_of(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else value.shape.rank()


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


@functools.cache
def _schema(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: ir.Node) -> onnx.defs.OpSchema | None:
    """The operator's definition at the model's opset, which loading stores as `node.version`."""
    return _schema(node.op_type, node.version or 0, node.domain)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The node's attributes as Python values and arrays, with the schema's defaults filled in."""
    schema = schema_of(node)
    assert schema is not None
    defaults = [
        ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type and name not in node.attributes
    ]
    return {
        attribute.name: array_of(attribute.value)
        if attribute.type == ir.AttributeType.TENSOR
        else attribute.value
        for attribute in (*defaults, *node.attributes.values())
    }
