"""Checks nodes against their ONNX schemas, and gives every value a type and, where possible, a rank."""

import contextlib
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from tercet.errors import ModelError, UnsupportedError
from tercet.graph.nodes import inputs_of, label_of, printable, schema_of
from tercet.ops import refusal_of

# Shape inference reads small constants, such as a Reshape's target.
_MAX_INFERENCE_CONSTANT = 64
_MAX_LISTED = 20


def check_supported(graph: ir.Graph) -> None:
    """One error that lists every operator without a definition."""
    refused: dict[str, list[ir.Node]] = {}
    for node in graph:
        if reason := refusal_of(node):
            refused.setdefault(reason, []).append(node)
    lines = [
        f"  {printable(reason)}: {label_of(nodes[0])}" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
        for reason, nodes in refused.items()
    ]
    if lines:
        raise UnsupportedError("\n".join(["the model has unsupported operators:", *lines]))


def check_node(node: ir.Node) -> None:
    """Raises ModelError unless the node's inputs, outputs, attributes and types are as its schema allows."""
    schema = schema_of(node)
    assert schema is not None
    if cause := _arity_fault(node, schema) or _attribute_fault(node, schema) or _type_fault(node, schema):
        raise ModelError(f"{label_of(node)}: {cause}")


def _formal(parameters: Sequence, position: int) -> onnx.defs.OpSchema.FormalParameter:
    return parameters[min(position, len(parameters) - 1)]


def _arity_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"the operator cannot take {len(node.inputs)} inputs"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        return f"the operator cannot have {len(node.outputs)} outputs"
    for position, value in enumerate(node.inputs):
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


def type_name(value: ir.Value) -> str:
    """The type as ONNX schemas and ONNX Runtime write it."""
    return f"tensor({value.dtype.name.lower()})" if value.dtype is not None else "unknown"


def _type_fault(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    chosen: dict[str, str] = {}
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        formal, given = _formal(schema.inputs, position), type_name(value)
        if given not in formal.types:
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
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        # ONNX refuses some geometry that is settled here. Real faults are named when binding.
        try:
            inferred = _infer(node, with_shapes=False)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ModelError(f"{label_of(node)}: {printable(str(error).strip())}") from None
    schema = schema_of(node)
    assert schema is not None
    for position, value in enumerate(node.outputs):
        proto = inferred.get(f"output{position}", onnx.TypeProto())
        value.type = ir.serde.deserialize_type_proto_for_type(proto)
        value.shape = ir.serde.deserialize_type_proto_for_shape(proto)
        if value.type is None or value.dtype == ir.DataType.UNDEFINED:
            raise ModelError(f"{label_of(node)}: the type of output {position} cannot be worked out")
        if type_name(value) not in _formal(schema.outputs, position).types:
            raise ModelError(
                f"{label_of(node)}: an output cannot be {type_name(value)} at opset {node.version}"
            )


def _infer(node: ir.Node, with_shapes: bool) -> dict[str, onnx.TypeProto]:
    names = {value: f"input{position}" for position, value in enumerate(inputs_of(node))}
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else names[value] for value in node.inputs)
    proto.output.extend(f"output{position}" for position in range(len(node.outputs)))
    proto.attribute.extend(
        ir.serde.serialize_attribute(a) for a in node.attributes.values() if a.name[0] != "_"
    )
    types, data = {}, {}
    for value, name in names.items():
        types[name] = ir.serde.serialize_value(value).type
        if not with_shapes:
            types[name].tensor_type.ClearField("shape")
        elif value.const_value is not None and value.const_value.size <= _MAX_INFERENCE_CONSTANT:
            with contextlib.suppress(TypeError):
                data[name] = onnx.numpy_helper.from_array(value.const_value.numpy())
    schema = schema_of(node)
    assert schema is not None
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 0)]
    return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
