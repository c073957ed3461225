"""Replaces a call by the body of its function: the model's own, the core's, or the operator's schema's."""

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from tercet.errors import ModelError, NodeError
from tercet.graph.nodes import (
    bodies_of,
    capture_count,
    label_of,
    own_inputs,
    schema_of,
    set_source,
    source_of,
)
from tercet.graph.scopes import close_bodies
from tercet.graph.types import type_to_proto
from tercet.ops.definition import EXPANSIONS, name_of

# Both far above real use. Past them a function calls itself, or doubles at every level.
MAX_DEPTH = 100
MAX_NODES = 1_000_000


def has_body(node: ir.Node) -> bool:
    schema: Any = schema_of(node)
    return schema is not None and (
        name_of(node) in EXPANSIONS or schema.has_function or schema.has_context_dependent_function
    )


class Functions:
    def __init__(self, model: ir.Model) -> None:
        self._own = model.functions
        sizes: dict[ir.OperatorIdentifier, int] = {}
        if self._expanded_size(model.graph, sizes, 0) > MAX_NODES + sum(1 for _ in model.graph.all_nodes()):
            raise ModelError(f"the model's functions expand to more than {MAX_NODES} nodes")

    def _expanded_size(self, graph: ir.Graph | ir.Function, sizes: dict, depth: int) -> int:
        total = 0
        for node in graph.all_nodes():
            if (function := self.own(node)) is not None and node.op_identifier() not in sizes:
                if depth >= MAX_DEPTH:
                    raise ModelError(
                        f"{label_of(node)}: functions are recursive, or nest over {MAX_DEPTH} deep"
                    )
                sizes[node.op_identifier()] = self._expanded_size(function, sizes, depth + 1)
            total += 1 + sizes.get(node.op_identifier(), 0)
        return total

    def own(self, node: ir.Node) -> ir.Function | None:
        return self._own.get(node.op_identifier())

    def expand(self, node: ir.Node) -> list[ir.Node]:
        """Puts the body in the node's place, and returns its nodes."""
        function = self.own(node)
        function = _operator_body(node) if function is None else function
        if len(node.inputs) > len(function.inputs) or any(
            v.uses() for v in node.outputs[len(function.outputs) :]
        ):
            raise ModelError(f"{label_of(node)}: it has more inputs or outputs than its function")
        values: dict[ir.Value, ir.Value | None] = dict.fromkeys(function.inputs) | dict(
            zip(function.inputs, node.inputs)
        )
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        nodes = _Copier(values, defaults | dict(node.attributes), source_of(node)).nodes(function)
        for old, formal in zip(node.outputs, function.outputs):
            # Through an Identity, because a function may return one value twice, or one of its inputs.
            nodes.append(ir.Node("", "Identity", [values[formal]], version=_ANY_TYPE_IDENTITY))
            set_source(nodes[-1], source_of(node), is_plumbing=True)
            nodes[-1].outputs[0].name = old.name
            old.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
        graph = node.graph
        assert graph is not None
        graph.insert_after(node, nodes)
        graph.remove(node, safe=True)
        close_bodies(nodes)
        return nodes


_ANY_TYPE_IDENTITY = 25


def _operator_body(node: ir.Node) -> ir.Function:
    schema = schema_of(node)
    assert schema is not None
    names = [f"input{position}" if value else "" for position, value in enumerate(own_inputs(node))]
    captures = _open_bodies(node)
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names)
    call.output.extend(f"output{i}" if value.name else "" for i, value in enumerate(node.outputs))
    call.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    call.attribute.extend(default for default in defaults if default.name not in node.attributes)
    types = [type_to_proto(v.type, v.shape) if v else onnx.TypeProto() for v in own_inputs(node)]
    try:
        if name_of(node) in EXPANSIONS:
            proto = onnx.parser.parse_function(EXPANSIONS[name_of(node)](node))
        else:
            proto = onnx.FunctionProto.FromString(_serialized_body(schema, node.version or 0, call, types))
    except (
        NodeError,
        ValueError,
        RuntimeError,
        IndexError,
        onnx.shape_inference.InferenceError,
        onnx.defs.SchemaError,
    ) as error:
        raise ModelError(f"{label_of(node)}: {str(error).strip()!r}") from None
    if not proto.node:
        raise ModelError(f"{label_of(node)}: its attributes or input types are not valid")
    proto.attribute_proto.extend(defaults)
    del proto.attribute[:]
    proto.input.extend(captures)
    # A body declares the optional outputs that it was not asked to compute. Nothing reads them.
    asked = [name for name, given in zip(proto.output, call.output) if given]
    proto.output[:] = [name if name in asked else asked[0] for name in proto.output]
    function = ir.serde.deserialize_function(proto)
    # FlexAttention's body imports no version of ONNX's own domain, and holds the nodes of its graph attributes.
    opsets = {
        "": onnx.defs.onnx_opset_version() if node.domain else node.version,
        **{inner.domain: inner.version for body in bodies_of(node) for inner in body},
        **function.opset_imports,
    }
    for inner in function.all_nodes():
        inner.version = opsets.get(inner.domain, node.version)
    return function


def _open_bodies(node: ir.Node) -> list[str]:
    """Makes what the node's graphs capture free names again, for its function to take as further inputs."""
    names = [f"tercet_capture{position}" for position in range(capture_count(node))]
    for body in bodies_of(node):
        for name in reversed(names):
            body.inputs.pop().name = name
    return names


def _serialized_body(schema: Any, opset: int, call: onnx.NodeProto, types: list[onnx.TypeProto]) -> bytes:
    def newest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        return schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    version = newest(schema.context_dependent_function_opset_versions)
    serialized = [kind.SerializeToString() for kind in types]
    return schema.get_context_dependent_function_with_opset_version(
        version, call.SerializeToString(), serialized
    )


class _Copier:
    def __init__(
        self, values: dict[ir.Value, ir.Value | None], given: Mapping[str, ir.Attr], source: ir.Node
    ) -> None:
        self._values, self._given, self._source = values, given, source

    def nodes(self, originals: ir.Graph | ir.Function) -> list[ir.Node]:
        copies = []
        for node in originals:
            inputs = [None if value is None else self._values[value] for value in node.inputs]
            attributes = [copy for a in node.attributes.values() if (copy := self._attribute(a)) is not None]
            outputs = [self._value(value) for value in node.outputs]
            copies.append(
                ir.Node(
                    node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs,
                    version=node.version, name=node.name,
                )
            )  # fmt: skip
            set_source(copies[-1], self._source)
        return copies

    def _value(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
        self._values[value] = copy
        return copy

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        name = attribute.name
        if attribute.ref_attr_name is not None:
            if attribute.ref_attr_name not in self._given:
                return None
            attribute = self._given[attribute.ref_attr_name]
            if attribute.type == ir.AttributeType.GRAPH:
                raise ModelError(f"{label_of(self._source)}: a graph cannot be passed to a function")
        if attribute.type != ir.AttributeType.GRAPH:
            return ir.Attr(name, attribute.type, attribute.value)
        body = attribute.value
        inputs = [self._value(value) for value in body.inputs]
        for value in body.initializers.values():
            self._value(value)
        nodes = self.nodes(body)
        outputs: list[Any] = [self._values[value] for value in body.outputs]
        initializers: list[Any] = [self._values[value] for value in body.initializers.values()]
        return ir.AttrGraph(name, ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers))
