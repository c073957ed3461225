"""Has OpenVINO's ONNX reader convert a run of nodes, and joins the result to what came before."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ov_ep import runtime
from tercet.graph.nodes import is_used, schema_of

# A node, and its inputs as OpenVINO gets them.
Step = tuple[ir.Node, list[ir.Value | None]]


@functools.cache
def _opsets(op_type: str, since: int) -> frozenset[int]:
    later = range(since, onnx.defs.onnx_opset_version() + 1)
    return frozenset(opset for opset in later if onnx.defs.get_schema(op_type, opset).since_version == since)


def opsets_of(node: ir.Node) -> frozenset[int]:
    """Those in which the node means what it does. The nodes of a function need not have the model's."""
    schema = schema_of(node)
    assert schema is not None
    return _opsets(node.op_type, schema.since_version)


def read(
    steps: Sequence[Step], opset: int, sources: Mapping[ir.Value, Any], wanted: Sequence[ir.Value]
) -> list[Any]:
    """OpenVINO's outputs for `wanted`. A source is one of its outputs, or an array for the reader to see."""
    made = [value for node, _ in steps for value in node.outputs]
    # The model's own names are left behind: the reader renames and merges values by theirs.
    names = {value: f"v{position}" for position, value in enumerate([*sources, *made])}
    inline = {value: source for value, source in sources.items() if isinstance(source, np.ndarray)}
    joined = {value: source for value, source in sources.items() if value not in inline}

    def declared(value: ir.Value, shape: Sequence[int | None] | None) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(names[value], int(value.dtype or 0), shape)

    graph = onnx.helper.make_graph(
        [_node_proto(step, names) for step in steps],
        "region",
        [declared(value, _extents(source.get_partial_shape())) for value, source in joined.items()],
        [declared(value, None) for value in wanted],
        [onnx.numpy_helper.from_array(array, names[value]) for value, array in inline.items()],
    )
    proto = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    model = runtime.core().read_model(proto.SerializeToString())
    parameters, results = model.get_parameters(), model.get_results()
    if (len(parameters), len(results)) != (len(joined), len(wanted)):
        raise RuntimeError("its ONNX reader dropped an input or an output")
    for parameter, source in zip(parameters, joined.values()):
        redirect(parameter.output(0).get_target_inputs(), source)
    return [result.input_value(0) for result in results]


def redirect(readers: Any, source: Any) -> None:
    for reader in readers:
        reader.replace_source_output(source)


def _extents(shape: Any) -> list[int | None] | None:
    return [d.get_length() if d.is_static else None for d in shape] if shape.rank.is_static else None


def _node_proto(step: Step, names: Mapping[ir.Value, str]) -> onnx.NodeProto:
    node, inputs = step
    proto = onnx.NodeProto(op_type=node.op_type)
    proto.input.extend("" if value is None else names[value] for value in inputs)
    # Split counts its outputs. Other operators only work harder for one that is not used.
    outputs = list(node.outputs)
    while node.op_type != "Split" and not is_used(outputs[-1]):
        outputs.pop()
    proto.output.extend(names[value] for value in outputs)
    attributes = (attribute for attribute in node.attributes.values() if attribute.name[0] != "_")
    proto.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    return proto
