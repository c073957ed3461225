"""Chooses the layout of each layout-sensitive node, by following how values lie in memory.

A Transpose only changes strides, so Transpose, MaxPool, Transpose runs in NHWC and moves nothing. A provider
names the nodes that it wants in a certain layout with `layout_for`. Every other node takes its input as it comes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.graph.nodes import attributes_of, constant_of, inputs_of, rank_of
from tercet.ops import LayoutRole, definition_of
from tercet.ops.gathers import gathered_order
from tercet.provider import Region
from tercet.tensor import Buffer, Layout, Order, Shape, Tensor, dense_strides, order_of

_IMAGE_RANKS = (3, 4, 5)
# Extents for dimensions that are not known. Being prime, they merge and split only as the real ones must.
_STAND_INS = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)


@dataclass(frozen=True)
class NodeLayout:
    layout: Layout | None
    # An input lies another way, and is transposed as it is read.
    converts_input: bool = False
    # A result leaves the region, and is transposed into row-major order for that.
    converts_output: bool = False


def assign_layouts(region: Region) -> dict[ir.Node, NodeLayout]:
    """Fills in `region.layouts`, and says what each node does.

    An image of one channel or one pixel lies the same way in both layouts. What grows out of it gets the layout
    that leaves the whole region with fewer conversions.
    """
    best = _Flow(region, "NCHW")
    if best.conversions and best.had_choice:
        best = min(best, _Flow(region, "NHWC"), key=lambda flow: flow.conversions)
    region.layouts.update(best.told)
    return best.assigned


class _Flow:
    """How each value of a region would lie, as the lowerings will decide it."""

    def __init__(self, region: Region, free_choice: Layout) -> None:
        self.assigned: dict[ir.Node, NodeLayout] = {}
        # What lowerings get as `call.layout`.
        self.told: dict[ir.Node, Layout] = {}
        self.had_choice = False
        self._provider, self._free_choice = region.provider, free_choice
        # Values that are not here are row-major.
        self._orders: dict[ir.Value, Order] = {}
        # The axes along which an expanded value repeats itself.
        self._repeated: dict[ir.Value, set[int]] = {}
        leaving = set(region.outputs)
        for node in region.nodes:
            order, assigned = self._follow(node)
            if order:
                self._orders.update((value, order) for value in node.outputs if rank_of(value) == len(order))
            is_transposed = any(v in leaving and not self._lies_as(v, None) for v in node.outputs)
            self.assigned[node] = replace(assigned, converts_output=is_transposed)
        self.conversions = sum(each.converts_input + each.converts_output for each in self.assigned.values())

    def _walked(self, value: ir.Value, order: Order | None) -> list[int]:
        """The order without axes that repeat or have extent 1, which lie the same wherever they are."""
        return [axis for axis in _long_axes(value, order) if axis not in self._repeated.get(value, ())]

    def _lies_as(self, value: ir.Value, order: Order | None) -> bool:
        return self._walked(value, order) == self._walked(value, self._orders.get(value))

    def _layout_from(self, source: ir.Value) -> Layout | None:
        layout, rank = _layout_of(self._orders.get(source)), rank_of(source)
        if layout == "NCHW" and rank in _IMAGE_RANKS and self._lies_as(source, order_of("NHWC", rank)):
            self.had_choice = True
            return self._free_choice
        return layout

    def _follow(self, node: ir.Node) -> tuple[Order | None, NodeLayout]:
        """The order of the node's results, and what to report."""
        role, rank = definition_of(node).layout_role, rank_of(node.outputs[0])
        source = node.inputs[0] if node.inputs else None
        if role in (LayoutRole.FOLLOWS, LayoutRole.GROWS):
            return self._like_inputs(node, role is LayoutRole.GROWS)
        if role is LayoutRole.NONE or source is None:
            return None, NodeLayout(None)
        order = self._orders.get(source)
        if role in (LayoutRole.SENSITIVE, LayoutRole.ANY_STRIDES):
            wanted = self._provider.layout_for(node)
            if role is LayoutRole.ANY_STRIDES and not (wanted and rank in _IMAGE_RANKS):
                return order, _reported(order, rank)
            layout = self.told[node] = wanted or self._layout_from(source) or "NCHW"
            order = order_of(layout, rank_of(source) or rank or 0)
            return order, NodeLayout(layout, not self._lies_as(source, order))
        if rank is None:
            return None, NodeLayout(None)
        if role is LayoutRole.TRANSPOSES:
            return self._transposed(node, source, rank), NodeLayout(None)
        if role is LayoutRole.RESHAPES:
            if self._lies_as(source, None):
                return None, NodeLayout(None)
            order = _reshaped(source, node.outputs[0], order)
            return order, NodeLayout(None) if order else NodeLayout("NCHW", converts_input=True)
        if role is LayoutRole.SORTS:
            axis = attributes_of(node)["axis"] % max(rank, 1)
            order = (*(other for other in range(rank) if other != axis), axis)
            return order, NodeLayout(_reported(order, rank).layout, not self._lies_as(source, order))
        order = order and (_reduced if role is LayoutRole.REDUCES else _gathered)(node, order, rank)
        return order, _reported(self._orders.get(source), rank_of(source))

    def _transposed(self, node: ir.Node, source: ir.Value, rank: int) -> Order | None:
        axes = list(attributes_of(node).get("perm", reversed(range(rank))))
        if sorted(axes) != list(range(rank)):
            return None
        self._repeated[node.outputs[0]] = {axes.index(axis) for axis in self._repeated.get(source, ())}
        return tuple(axes.index(axis) for axis in self._orders.get(source) or range(rank))

    def _like_inputs(self, node: ir.Node, grows: bool) -> tuple[Order | None, NodeLayout]:
        """As `leading_order` has it."""
        result, rank = node.outputs[0], rank_of(node.outputs[0])
        full = [v for v in inputs_of(node) if v.const_value is None and rank_of(v) == rank]
        if rank is None or not full:
            return None, _reported(None, rank)
        source = max(full, key=lambda value: len(self._walked(value, None)))
        order, walked = self._orders.get(source), self._walked(source, None)
        is_wider = not set(_long_axes(result, None)) <= set(walked)
        if (
            grows
            and rank in (4, 5)
            and (self._layout_from(source) if is_wider else _layout_of(order)) == "NHWC"
        ):
            order, self.told[node] = order_of("NHWC", rank), "NHWC"
        elif order and is_wider:
            by_stride = iter(self._walked(source, order))
            order = tuple(next(by_stride) if axis in walked else axis for axis in range(rank))
        if node.op_type == "Expand":
            self._repeated[result] = set(range(rank)) - set(walked)
        converts = not all(self._lies_as(value, order) for value in full)
        return order, replace(_reported(order, rank), converts_input=converts)


def _reported(order: Order | None, rank: int | None) -> NodeLayout:
    return NodeLayout(_layout_of(order) if rank in _IMAGE_RANKS else None)


def _layout_of(order: Order | None) -> Layout | None:
    if not order or order == order_of("NCHW", len(order)):
        return "NCHW"
    return "NHWC" if order == order_of("NHWC", len(order)) else None


def _long_axes(value: ir.Value, order: Order | None) -> list[int]:
    if value.shape is None:
        return []
    return [axis for axis in order or range(value.shape.rank()) if value.shape[axis] != 1]


def _reduced(node: ir.Node, order: Order, rank: int) -> Order | None:
    """The axes that are left keep their order."""
    if rank == len(order):
        return order
    attributes, given = attributes_of(node), node.inputs[1] if len(node.inputs) > 1 else None
    axes = attributes.get("axes", [attributes.get("axis", 0)]) if given is None else constant_of(given)
    kept = sorted(
        set(order) - {axis % len(order) for axis in ([] if axes is None else np.ravel(axes).tolist())}
    )
    return tuple(kept.index(axis) for axis in order if axis in kept)


def _gathered(node: ir.Node, order: Order, rank: int) -> Order:
    return gathered_order(order, attributes_of(node)["axis"] % len(order), rank - len(order) + 1)


def _reshaped(source: ir.Value, result: ir.Value, order: Order | None) -> Order | None:
    """The order of the view, or None if there is none, or the shapes do not tell."""
    assert source.shape is not None and result.shape is not None and order is not None
    before = _stand_in_shape(source.shape)
    known = {dim.value: n for dim, n in zip(source.shape, before) if not isinstance(dim, int) and dim.value}
    extents = [dim if isinstance(dim, int) else known.get(dim.value or "", 0) for dim in result.shape]
    if extents.count(0) == 1:
        extents[extents.index(0)] = math.prod(before) // math.prod(filter(None, extents))
    if not 0 < math.prod(extents) == math.prod(before):
        return None
    view = Tensor(Buffer(0), dtypes.UINT8, before, dense_strides(before, order)).reshaped(tuple(extents))
    if view is None:
        return None
    walked = [axis for axis in view.order if extents[axis] != 1]
    channels_last = order_of("NHWC", view.rank)
    return channels_last if [axis for axis in channels_last if axis in walked] == walked else view.order


def _stand_in_shape(shape: ir.Shape) -> Shape:
    """Unknown dimensions of one name get one extent."""
    names = [
        axis if isinstance(dim, int) or dim.value is None else dim.value for axis, dim in enumerate(shape)
    ]
    return tuple(
        dim if isinstance(dim, int) else _STAND_INS[names.index(name) % len(_STAND_INS)]
        for dim, name in zip(shape, names)
    )
