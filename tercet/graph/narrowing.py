"""Moves chosen nodes of some regions to a 16-bit type. What enters and leaves a region stays float32."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tercet import dtypes
from tercet.graph import precision
from tercet.graph.nodes import constant_of, is_used, set_constant, set_source
from tercet.ops import choose_definition, definition_of
from tercet.provider import Provider, Region

_CAST_OPSET = 21


def narrow(graph: ir.Graph, regions: Sequence[Region], provider: Provider) -> dict[ir.Node, str]:
    """Rewrites this provider's regions, and returns what `explain` should say of their nodes."""
    dtype = provider.narrow_type
    assert dtype is not None
    own = [region for region in regions if region.provider is provider]
    computing = [[node for node in region.nodes if node not in region.shape_nodes] for region in own]
    chosen, left = precision.choose(graph, computing, dtype)
    # These go by types, which are about to change.
    positions = {node: precision.narrowed_inputs(node) for node in chosen}
    weights: dict[ir.Value, ir.Value] = {}
    for region in own:
        _Rewriter(graph, region, dtype, weights).rewrite(positions, regions)
    for value in weights:
        if not is_used(value):
            value.const_value = None
    notes = {node: f"kept in float32 because {reason}" for node, reason in left.items()}
    return notes | dict.fromkeys(chosen, f"runs in {dtype.name}")


class _Rewriter:
    def __init__(
        self, graph: ir.Graph, region: Region, dtype: np.dtype, weights: dict[ir.Value, ir.Value]
    ) -> None:
        self._graph, self._region, self._dtype, self._weights = graph, region, dtype, weights
        self._nodes: list[ir.Node] = []
        # Each value in the narrow type, by the value that the model has for it.
        self._narrow: dict[ir.Value, ir.Value] = {}

    def rewrite(self, chosen: dict[ir.Node, list[int]], regions: Sequence[Region]) -> None:
        """`chosen` has the positions of the inputs to narrow, for each node to narrow."""
        region = self._region
        for node in region.nodes:
            # Each reader widens for itself, so that the cast fuses into it and no float32 copy is stored.
            widened: dict[ir.Value, ir.Value] = {}
            for position, value in enumerate(node.inputs):
                if value is None or definition_of(node).reads_only_shape:
                    continue
                if position in chosen.get(node, ()):
                    node.replace_input_with(position, self._narrowed(value, node))
                elif self._narrow.get(value) is value:
                    if value not in widened:
                        widened[value] = self._cast(value, dtypes.FLOAT32, node)
                    node.replace_input_with(position, widened[value])
            self._nodes.append(node)
            for value in node.outputs:
                if node in chosen and value.dtype == ir.DataType.FLOAT:
                    value.type = ir.TensorType(ir.DataType.from_numpy(self._dtype))
                    self._narrow[value] = value
        for value in [
            value for value in region.outputs if value in self._narrow and value.producer() in chosen
        ]:
            self._widen_for_others(value, regions)
        region.nodes = self._nodes

    def _narrowed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if (array := constant_of(value)) is not None:
            if value not in self._weights:
                self._weights[value] = ir.Value(name=value.name)
                set_constant(self._weights[value], array.astype(self._dtype))
            return self._weights[value]
        if value not in self._narrow:
            self._narrow[value] = self._cast(value, self._dtype, reader)
        return self._narrow[value]

    def _cast(self, value: ir.Value, dtype: np.dtype, source: ir.Node) -> ir.Value:
        kind = ir.DataType.from_numpy(dtype)
        result = ir.Value(name=value.name, shape=value.shape, type=ir.TensorType(kind))
        cast = ir.Node(
            "", "Cast", [value], [ir.AttrInt64("to", int(kind))], outputs=[result], version=_CAST_OPSET
        )
        set_source(cast, source, is_plumbing=True)
        choose_definition(cast)
        self._nodes.append(cast)
        return result

    def _widen_for_others(self, value: ir.Value, regions: Sequence[Region]) -> None:
        producer, inside = value.producer(), set(self._nodes)
        assert producer is not None
        uses = [(node, position) for node, position in value.uses() if node not in inside]
        wide = self._cast(value, dtypes.FLOAT32, producer)
        # A graph's outputs must come from its own nodes.
        self._graph.insert_after(producer, self._nodes[-1])
        for node, position in uses:
            node.replace_input_with(position, wide)
        for values in (self._graph.outputs, self._region.outputs, *(region.inputs for region in regions)):
            for position in [position for position, other in enumerate(values) if other is value]:
                values[position] = wide
        for region in regions:
            if value in region.deciding_inputs:
                region.deciding_inputs = region.deciding_inputs - {value} | {wide}
