"""Facts about the nodes and values of a loaded graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tercet.dtypes import STRING

# Filled by `tercet.ops.schemas.declare`, by domain and operator.
EXTRA_SCHEMAS: dict[tuple[str, str], onnx.defs.OpSchema] = {}


def printable(text: str) -> str:
    """Text from a model, with control characters escaped so that a terminal shows them and no more."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def source_of(node: ir.Node) -> ir.Node:
    """The node of the user's model that this one is, or was expanded from."""
    return node.meta.get("source", node)


def set_source(node: ir.Node, source: ir.Node, is_plumbing: bool = False) -> None:
    node.meta["source"], node.meta["is_plumbing"] = source, is_plumbing


def is_plumbing(node: ir.Node) -> bool:
    """An Identity that only joins things up, and that `explain` leaves out."""
    return node.meta.get("is_plumbing", False)


def label_of(node: ir.Node) -> str:
    if (source := source_of(node)) is not node:
        return f"{label_of(source)}, in a {printable(node.op_type)} of its expansion"
    if node.name:
        return f"{printable(node.op_type)} node {node.name!r}"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"{printable(node.op_type)} node with output {output!r}"


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH and not a.is_ref()]


def capture_count(node: ir.Node) -> int:
    """How many of the node's last inputs are values that its bodies read from outside."""
    return node.meta.get("captures", 0)


def set_capture_count(node: ir.Node, count: int) -> None:
    node.meta["captures"] = count


def own_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    return node.inputs[: len(node.inputs) - capture_count(node)]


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
    known = _schema(node.op_type, node.version or 0, node.domain)
    return known or EXTRA_SCHEMAS.get((node.domain, node.op_type))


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
