"""Checks nodes against their ONNX schemas, and gives every value a type and, where possible, a rank."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from tercet.errors import ModelError
from tercet.graph.nodes import inputs_of, label_of, own_inputs, printable, schema_of
from tercet.graph.types import type_from_proto, type_name, type_to_proto

# Shape inference reads small constants, such as a Reshape's target.
_MAX_INFERENCE_CONSTANT = 64
_INFERENCE_FAULTS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
)


def check_node(node: ir.Node) -> None:
    """Raises ModelError unless the node's inputs, outputs, attributes and types are as its schema allows."""
    schema = schema_of(node)
    assert schema is not None
    if cause := _arity_fault(node, schema) or _attribute_fault(node, schema) or _type_fault(node, schema):
        raise ModelError(f"{label_of(node)}: {cause}")


def _formal(parameters: Sequence, position: int) -> onnx.defs.OpSchema.FormalParameter:
    return parameters[min(position, len(parameters) - 1)]


def _arity_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    if not schema.min_input <= len(own_inputs(node)) <= schema.max_input:
        return f"the operator cannot take {len(own_inputs(node))} inputs"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return f"the operator cannot have {len(node.outputs)} outputs"
    for position, value in enumerate(own_inputs(node)):
        formal = _formal(schema.inputs, position)
        if value is None and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            return f"input {formal.name} is missing"
    return None


def _attribute_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    declared: dict = dict(schema.attributes)
    for name, attribute in node.attributes.items():
        if name not in declared and not name.startswith("_"):
            return f"the operator has no attribute {name!r} at opset {node.version}"
        if name in declared and (attribute.is_ref() or int(attribute.type) != int(declared[name].type)):
            return f"attribute {name} must be of type {declared[name].type.name}"
    missing = [name for name in declared if declared[name].required and name not in node.attributes]
    return f"attribute {missing[0]} is missing" if missing else None


def _allows(formal: onnx.defs.OpSchema.FormalParameter, given: str) -> bool:
    return given in formal.types


def _type_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    chosen: dict[str, str] = {}
    for position, value in enumerate(own_inputs(node)):
        if value is None:
            continue
        formal, given = _formal(schema.inputs, position), type_name(value.type)
        if not _allows(formal, given):
            return f"input {formal.name} cannot be {given} at opset {node.version}"
        if formal.is_homogeneous and chosen.setdefault(formal.type_str, given) != given:
            return f"input {formal.name} is {given}, and must be {chosen[formal.type_str]} like the others"
    return None


def infer_outputs(node: ir.Node) -> None:
    """Set the outputs' types and shapes from the inputs', whatever the file declared.

    Shapes here only guide layouts and capability. Buffers are sized when binding, by our own geometry.
    """
    try:
        inferred = _infer(node, with_shapes=True)
    except _INFERENCE_FAULTS:
        # ONNX refuses some geometry that is settled here. Real faults are named when binding.
        try:
            inferred = _infer(node, with_shapes=False)
        except _INFERENCE_FAULTS as error:
            raise ModelError(f"{label_of(node)}: {printable(str(error).strip())}") from None
    schema = schema_of(node)
    assert schema is not None
    for position, value in enumerate(node.outputs):
        proto = inferred.get(f"output{position}", onnx.TypeProto())
        value.type = type_from_proto(proto) or _declared_type(node, schema, position)
        value.shape = (
            ir.serde.deserialize_type_proto_for_shape(proto) if proto.HasField("tensor_type") else None
        )
        if value.type is None:
            raise ModelError(f"{label_of(node)}: the type of output {position} cannot be worked out")
        if not _allows(_formal(schema.outputs, position), type_name(value.type)):
            raise ModelError(
                f"{label_of(node)}: an output cannot be {type_name(value.type)} at opset {node.version}"
            )


def _declared_type(node: ir.Node, schema: onnx.defs.OpSchema, output: int) -> Any:
    """For a schema that infers nothing: the type that an input gives its variable, or else the first allowed."""
    formal = _formal(schema.outputs, output)
    for position, value in enumerate(node.inputs):
        if value is not None and _formal(schema.inputs, position).type_str == formal.type_str:
            return value.type
    listed = [c.allowed_type_strs for c in schema.type_constraints if c.type_param_str == formal.type_str]
    match = re.fullmatch(r"tensor\((\w+)\)", listed[0][0] if listed else formal.type_str)
    return ir.TensorType(ir.DataType[match[1].upper()]) if match else None


def _serialized(attribute: ir.Attr) -> onnx.AttributeProto:
    if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == ir.DataType.STRING:
        # The IR cannot write strings from an array.
        tensor = onnx.numpy_helper.from_array(attribute.value.numpy())
        return onnx.helper.make_attribute(attribute.name, tensor)
    return ir.serde.serialize_attribute(attribute)


def _infer(node: ir.Node, with_shapes: bool) -> dict[str, onnx.TypeProto]:
    names = {value: f"input{position}" for position, value in enumerate(inputs_of(node))}
    schema = schema_of(node)
    assert schema is not None
    if not schema.has_type_and_shape_inference_function:
        return {}
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else names[value] for value in node.inputs)
    proto.output.extend(f"output{position}" for position in range(len(node.outputs)))
    proto.attribute.extend(_serialized(a) for a in node.attributes.values() if a.name[0] != "_")
    types, data = {}, {}
    for value, name in names.items():
        types[name] = type_to_proto(value.type, value.shape if with_shapes else None)
        if (
            with_shapes
            and value.const_value is not None
            and value.const_value.size <= _MAX_INFERENCE_CONSTANT
        ):
            with contextlib.suppress(TypeError):
                data[name] = onnx.numpy_helper.from_array(value.const_value.numpy())
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 0)]
    return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
