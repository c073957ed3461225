"""Drops unused nodes, expands functions, checks every node, and folds those that depend on constants alone."""

import math

import numpy as np
import onnx_ir as ir

from tercet import registry
from tercet.errors import InputError, ModelError, UnsupportedError
from tercet.graph import idioms
from tercet.graph.check import check_node, infer_outputs
from tercet.graph.functions import Functions, has_body
from tercet.graph.nodes import (
    attributes_of,
    bodies_of,
    constant_of,
    dtype_of,
    inputs_of,
    is_used,
    label_of,
    printable,
    set_constant,
    source_of,
)
from tercet.graph.scopes import close_bodies, pass_captures
from tercet.ops import choose_definition, definition_of, refusal_of
from tercet.provider import Region

# A node whose result is larger than both this and its inputs runs with the model instead.
MAX_FOLDED_BYTES = 64 << 20


def simplify(model: ir.Model) -> dict[ir.Node, str]:
    """Returns why each node of the user's model that no longer runs was removed."""
    simplifier = _Simplifier(Functions(model))
    close_bodies(model.graph)
    simplifier.remove_unused(model.graph)
    simplifier.check_supported(model.graph)
    simplifier.simplify(model.graph)
    return simplifier.removed


class _Simplifier:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self.removed: dict[ir.Node, str] = {}

    def remove_unused(self, graph: ir.Graph, reason: str = "no output depends on it") -> None:
        for node in reversed(graph):
            if any(map(is_used, node.outputs)):
                for body in bodies_of(node):
                    self.remove_unused(body, reason)
            else:
                self.removed.setdefault(source_of(node), reason)
                graph.remove(node, safe=True)

    def check_supported(self, graph: ir.Graph) -> None:
        """One error that lists every operator without a definition, in bodies and functions too."""
        refused: dict[str, list[ir.Node]] = {}
        graphs: list[ir.Graph | ir.Function] = [graph]
        for each in graphs:
            for node in each.all_nodes():
                if (function := self._functions.own(node)) is not None:
                    graphs += [] if any(function is seen for seen in graphs) else [function]
                elif not has_body(node) and (reason := refusal_of(node)):
                    refused.setdefault(reason, []).append(node)
        lines = [
            f"  {printable(reason)}: {label_of(first)}" + (f" and {len(rest)} more" if rest else "")
            for reason, (first, *rest) in refused.items()
        ]
        if lines:
            raise UnsupportedError("\n".join(["the model has unsupported operators:", *lines]))

    def simplify(self, graph: ir.Graph) -> None:
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            if self._functions.own(node) is not None or not self._resolve(node):
                pending += reversed(self._functions.expand(node))
            elif replacement := idioms.log_sum_exp(node):
                graph.insert_after(node, replacement)
                node.outputs[0].replace_all_uses_with(replacement.outputs[0], replace_graph_outputs=True)
                graph.remove(node, safe=True)
                pending.append(replacement)
            elif results := [_constant_value(node)] if node.op_type == "Constant" else _fold(node):
                self.removed[source_of(node)] = "folded into a constant"
                _replace_with_constants(graph, node, results)
        self.remove_unused(graph, "not needed once the graph is simplified")

    def _resolve(self, node: ir.Node) -> bool:
        """Check the node, type its outputs and choose its definition. False if it has only a function body."""
        reason = refusal_of(node)
        if reason and not has_body(node):
            raise UnsupportedError(f"{label_of(node)}: {printable(reason)}")
        check_node(node)
        if reason or node.op_type == "Constant":
            return not reason
        if bodies_of(node):
            pass_captures(node)
        else:
            infer_outputs(node)
        if reason := choose_definition(node):
            if has_body(node):
                return False
            raise UnsupportedError(f"{label_of(node)}: {reason}")
        if type_bodies := definition_of(node).type_bodies:
            type_bodies(node, self.simplify)
        return True


def _constant_value(node: ir.Node) -> np.ndarray:
    attributes = attributes_of(node)
    if len(attributes) != 1:
        raise ModelError(f"{label_of(node)}: it needs exactly one attribute")
    ((name, value),) = attributes.items()
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return value if name in ("value", "sparse_value") else np.array(value, types[name.removesuffix("s")])


def _fold(node: ir.Node) -> list[np.ndarray]:
    if definition_of(node).lower is None or any(value.const_value is None for value in inputs_of(node)):
        return []
    limit = max(MAX_FOLDED_BYTES, 4 * sum(np.asarray(constant_of(value)).nbytes for value in inputs_of(node)))
    used = [value for value in node.outputs if is_used(value)]
    for value in used:
        if value.shape is None or not value.shape.is_static():
            return []
        if math.prod(value.shape.numpy()) * dtype_of(value).itemsize > limit:
            return []
    provider = registry.host_provider()
    try:
        return provider.compile(Region(provider, [node], outputs=used))([])
    except InputError:
        # The node may be in a branch that is never taken. If it does run, it fails then.
        return []


def _replace_with_constants(graph: ir.Graph, node: ir.Node, results: list[np.ndarray]) -> None:
    """Unlink the node, and let go of the constants that only it read."""
    sources, used = inputs_of(node), [value for value in node.outputs if is_used(value)]
    for value, array in zip(used, results):
        set_constant(value, array)
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    graph.remove(node)
    node.attributes.clear()
    for value in sources:
        if not is_used(value):
            value.const_value = None
