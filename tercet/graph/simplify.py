"""Drops unused nodes, checks the rest, and folds those that depend on constants alone."""

import math

import numpy as np
import onnx_ir as ir

from tercet import registry
from tercet.errors import InputError, ModelError, UnsupportedError
from tercet.graph.check import check_node, check_supported, infer_outputs
from tercet.graph.nodes import (
    attributes_of,
    constant_of,
    dtype_of,
    inputs_of,
    is_used,
    label_of,
    origin_of,
    set_constant,
)
from tercet.ops import definition_of
from tercet.provider import Region

# A node whose result is larger than both this and its inputs runs with the model instead.
MAX_FOLDED_BYTES = 64 << 20


def simplify(graph: ir.Graph) -> dict[int, str]:
    """Returns why each node was removed, by its position in the user's model."""
    removed = _remove_unused(graph)
    check_supported(graph)
    for node in list(graph):
        check_node(node)
        if node.op_type == "Constant":
            results = [_constant_value(node)]
        else:
            infer_outputs(node)
            if reason := definition_of(node).refuses(node):
                raise UnsupportedError(f"{label_of(node)}: {reason}")
            results = _fold(node)
        if results:
            removed[origin_of(node)] = "folded into a constant"
            for value, array in zip(node.outputs, results):
                set_constant(value, array)
            _replace_with_constants(graph, node)
    return removed


def _remove_unused(graph: ir.Graph) -> dict[int, str]:
    removed = {}
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            removed[origin_of(node)] = "no output depends on it"
            graph.remove(node, safe=True)
    return removed


def _constant_value(node: ir.Node) -> np.ndarray:
    attributes = attributes_of(node)
    if len(attributes) != 1:
        raise ModelError(f"{label_of(node)}: it needs exactly one attribute")
    ((name, value),) = attributes.items()
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return value if name == "value" else np.array(value, types[name.removesuffix("s")])


def _fold(node: ir.Node) -> list[np.ndarray]:
    constants = [constant_of(value) for value in inputs_of(node)]
    if any(constant is None for constant in constants):
        return []
    limit = max(MAX_FOLDED_BYTES, 4 * sum(c.nbytes for c in constants if c is not None))
    for value in node.outputs:
        if value.shape is None or not value.shape.is_static():
            return []
        if math.prod(value.shape.numpy()) * dtype_of(value).itemsize > limit:
            return []
    provider = registry.host_provider()
    try:
        return provider.compile(Region(provider, [node], outputs=list(node.outputs)))([])
    except InputError as error:
        raise ModelError(str(error)) from None


def _replace_with_constants(graph: ir.Graph, node: ir.Node) -> None:
    """Unlink the node, and let go of the constants that only it read."""
    sources = inputs_of(node)
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    graph.remove(node)
    node.attributes.clear()
    for value in sources:
        if not is_used(value):
            value.const_value = None
