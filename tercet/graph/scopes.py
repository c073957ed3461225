"""Makes control-flow bodies self-contained, so that every pass treats a body like any other graph.

Each value that a body reads from outside becomes a further input of both the body and its node.
"""

from collections.abc import Iterable

import onnx_ir as ir

from tercet.graph.nodes import bodies_of, capture_count, inputs_of, own_inputs, set_capture_count


def close_bodies(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        bodies = bodies_of(node)
        for body in bodies:
            close_bodies(body)
        read = (
            value
            for body in bodies
            for inner in body
            for value in inputs_of(inner)
            if value.graph is not body
        )
        captured = list(dict.fromkeys(read))
        for body in bodies:
            stand_ins = {value: ir.Value(name=value.name) for value in captured}
            body.inputs.extend(stand_ins.values())
            for inner in body:
                for position, value in enumerate(inner.inputs):
                    if value in stand_ins:
                        inner.replace_input_with(position, stand_ins[value])
        if captured:
            _set_inputs(node, [*node.inputs, *captured])
            set_capture_count(node, len(captured))


def pass_captures(node: ir.Node) -> None:
    """Tell the bodies what is now known of the values they capture. Constants stop being inputs."""
    count = capture_count(node)
    own, captured = own_inputs(node), inputs_of(node)[len(inputs_of(node)) - count :]
    for body in bodies_of(node):
        for outer, inner in zip(captured, body.inputs[len(body.inputs) - count :]):
            inner.type, inner.shape, inner.const_value = outer.type, outer.shape, outer.const_value
            if outer.const_value is not None:
                body.inputs.remove(inner)
    variable = [value for value in captured if value.const_value is None]
    _set_inputs(node, [*own, *variable])
    set_capture_count(node, len(variable))


def _set_inputs(node: ir.Node, values: list[ir.Value | None]) -> None:
    node.resize_inputs(len(values))
    for position, value in enumerate(values):
        node.replace_input_with(position, value)
