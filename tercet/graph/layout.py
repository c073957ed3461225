"""Chooses the layout of each layout-sensitive node, by following how values lie in memory.

A Transpose only changes strides, so Transpose, MaxPool, Transpose runs in NHWC and moves nothing.
"""

from dataclasses import dataclass

import onnx_ir as ir

from tercet.graph.nodes import attributes_of, inputs_of, rank_of
from tercet.ops import LayoutRole, definition_of
from tercet.provider import Region
from tercet.tensor import Layout, Order, order_of


@dataclass(frozen=True)
class NodeLayout:
    layout: Layout | None
    # The node's input lies another way, so it is copied first.
    converts_input: bool = False


def assign_layouts(region: Region) -> dict[ir.Node, NodeLayout]:
    """Fills in `region.layouts`, and says what each node does."""
    # Values that are not here are row-major.
    orders: dict[ir.Value, Order] = {}
    assigned = {}
    for node in region.nodes:
        role = definition_of(node).layout_role
        source = node.inputs[0] if node.inputs else None
        rank = rank_of(node.outputs[0])
        if role is LayoutRole.FOLLOWS:
            full = [v for v in inputs_of(node) if v.const_value is None and rank_of(v) == rank]
            source = max(full, key=lambda value: len(_long_axes(value, None)), default=None)
        order = orders.get(source) if source is not None else None
        if role in (LayoutRole.SENSITIVE, LayoutRole.ANY_STRIDES):
            assert source is not None
            wanted = region.provider.layout_for(node)
            if role is LayoutRole.SENSITIVE or (wanted and rank in (3, 4, 5)):
                region.layouts[node] = wanted or _layout_of(order) or "NCHW"
                new_order = order_of(region.layouts[node], rank_of(source) or rank or 0)
                converts = _long_axes(source, new_order) != _long_axes(source, order)
                assigned[node] = NodeLayout(region.layouts[node], converts)
                order = new_order
        elif role is LayoutRole.TRANSPOSES and rank is not None:
            axes = list(attributes_of(node).get("perm", reversed(range(rank))))
            is_valid = sorted(axes) == list(range(rank))
            order = tuple(axes.index(axis) for axis in order or range(rank)) if is_valid else None
        elif role is not LayoutRole.FOLLOWS:
            order = None
        if order:
            orders.update((value, order) for value in node.outputs if rank_of(value) == len(order))
        is_image = rank in (3, 4, 5) and role in (LayoutRole.FOLLOWS, LayoutRole.ANY_STRIDES)
        assigned.setdefault(node, NodeLayout(_layout_of(order) if is_image else None))
    return assigned


def _layout_of(order: Order | None) -> Layout | None:
    if not order or order == order_of("NCHW", len(order)):
        return "NCHW"
    return "NHWC" if order == order_of("NHWC", len(order)) else None


def _long_axes(value: ir.Value, order: Order | None) -> list[int]:
    """The order without axes of extent 1, which lie the same wherever they are."""
    if value.shape is None:
        return []
    return [axis for axis in order or range(value.shape.rank()) if value.shape[axis] != 1]
