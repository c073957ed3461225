"""Writes a region as an OpenVINO model, through OpenVINO's ONNX reader."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ov_ep import runtime
from tercet.graph.nodes import constant_of, inputs_of, is_used
from tercet.provider import Region

# None is an extent that may change from call to call.
PartialShape = tuple[int | None, ...]

# The reader must see small constants, such as axes. Larger ones bypass it.
_MAX_INLINE_CONSTANT = 64


def shareable(array: np.ndarray) -> np.ndarray:
    """The same memory, marked writable. OpenVINO only reads it, but refuses to share a read-only array."""
    if array.flags.writeable:
        return array
    interface = array.__array_interface__
    alias = {**interface, "data": (interface["data"][0], False)}
    return np.asarray(SimpleNamespace(__array_interface__=alias, owner=array))


def translate(region: Region, shapes: Sequence[PartialShape], outputs: Sequence[ir.Value]) -> Any:
    """A model from the region's inputs to `outputs`, by position. It shares the weights' memory."""
    ov = runtime.openvino()
    read = dict.fromkeys(value for node in region.nodes for value in inputs_of(node))
    constants = {value: array for value in read if (array := constant_of(value)) is not None}
    weights = {value: array for value, array in constants.items() if array.size > _MAX_INLINE_CONSTANT}
    inline = {value: array for value, array in constants.items() if value not in weights}
    inputs = dict(zip(region.inputs, shapes)) | {value: array.shape for value, array in weights.items()}

    model = runtime.core().read_model(_as_onnx(region.nodes, inputs, inline, outputs).SerializeToString())
    parameters = model.get_parameters()
    if (len(parameters), len(model.get_results())) != (len(inputs), len(outputs)):
        raise RuntimeError("its ONNX reader dropped an input or an output")
    for parameter, array in zip(parameters[len(shapes) :], weights.values()):
        constant = ov.op.Constant(shareable(np.require(array, requirements=["C", "A"])), shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _as_onnx(
    nodes: Sequence[ir.Node],
    inputs: dict[ir.Value, PartialShape],
    constants: dict[ir.Value, np.ndarray],
    outputs: Sequence[ir.Value],
) -> onnx.ModelProto:
    """The model's own names are left behind: the reader renames and merges values by theirs."""
    made = [value for node in nodes for value in node.outputs]
    names = {value: f"v{position}" for position, value in enumerate([*inputs, *constants, *made])}

    def declared(value: ir.Value, shape: PartialShape | None) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(names[value], int(value.dtype or 0), shape)

    graph = onnx.helper.make_graph(
        [_node_proto(node, names) for node in nodes],
        "region",
        [declared(value, shape) for value, shape in inputs.items()],
        [declared(value, None) for value in outputs],
        [onnx.numpy_helper.from_array(array, names[value]) for value, array in constants.items()],
    )
    opsets = {node.domain: node.version or 0 for node in nodes}
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(*o) for o in opsets.items()])


def _node_proto(node: ir.Node, names: dict[ir.Value, str]) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else names[value] for value in node.inputs)
    while proto.input and not proto.input[-1]:
        proto.input.pop()
    # Split counts its outputs. Other operators only work harder for one that is not used.
    outputs = list(node.outputs)
    while node.op_type != "Split" and not is_used(outputs[-1]):
        outputs.pop()
    proto.output.extend(names[value] for value in outputs)
    proto.attribute.extend(
        ir.serde.serialize_attribute(a) for a in node.attributes.values() if a.name[0] != "_"
    )
    return proto
