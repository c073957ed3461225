"""Recognises operators that a graph spells out, where the operator itself is more accurate."""

import numpy as np
import onnx_ir as ir

from tercet.graph.nodes import attributes_of, constant_of, set_source, source_of


def _made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    producer = None if value is None or value.const_value is not None else value.producer()
    return producer if producer is not None and (producer.domain, producer.op_type) == ("", op_type) else None


def _kept_axes(reduction: ir.Node) -> list[int] | None:
    """The axes of a reduction that names them and keeps them."""
    attributes, given = attributes_of(reduction), reduction.inputs[1] if len(reduction.inputs) > 1 else None
    axes = attributes.get("axes") if given is None else constant_of(given)
    return np.ravel(axes).tolist() or None if axes is not None and attributes["keepdims"] else None


def log_sum_exp(node: ir.Node) -> ir.Node | None:
    """Log(ReduceSum(Exp(x - max(x)))) as ReduceLogSumExp, which keeps the terms that a sum with 1 would lose.

    Subtracting the maximum rules out overflow, so the two differ only in rounding.
    """
    total = _made_by(node.inputs[0], "ReduceSum") if (node.domain, node.op_type) == ("", "Log") else None
    powers = _made_by(total.inputs[0], "Exp") if total else None
    shifted = _made_by(powers.inputs[0], "Sub") if powers else None
    top = _made_by(shifted.inputs[1], "ReduceMax") if shifted else None
    if not (total and shifted and top) or top.inputs[0] is not shifted.inputs[0]:
        return None
    axes = _kept_axes(total)
    if axes is None or axes != _kept_axes(top):
        return None
    replacement = ir.Node("", "ReduceLogSumExp", shifted.outputs, [ir.AttrInt64s("axes", axes)], version=13)
    replacement.outputs[0].name = node.outputs[0].name
    set_source(replacement, source_of(node))
    return replacement
