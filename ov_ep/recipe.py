"""What one compiled model is made from. Sets of inputs with equal recipes share the model."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ov_ep import ranges
from ov_ep.capability import Capability
from ov_ep.geometry import Geometry, Site, UnsuitableError, operands_of, settings_of
from ov_ep.guards import Guards
from tercet.graph.nodes import inputs_of, is_used, label_of
from tercet.provider import Region

# An extent is fixed, within two bounds, or None for any.
PartialShape = tuple[int | tuple[int, int] | None, ...]

# The settings that OpenVINO follows when they change from call to call. It ignores a change of others, such
# as Tile's repeats and TopK's K, so those are compiled in.
_VARIABLE_SETTINGS = {
    "Reshape": (1,),
    "Expand": (1,),
    "ConstantOfShape": (0,),
    "Slice": (1, 2),
    "Range": (0, 1, 2),
    "Pad": (1,),
    "Resize": (3,),
}
# OpenVINO folds larger results of shape arithmetic by itself, so plans need not hold them.
_MAX_STATIC_PIN = 4096


@dataclass(frozen=True, eq=False)
class Recipe:
    nodes: list[ir.Node]
    inputs: dict[ir.Value, PartialShape]
    outputs: list[ir.Value]
    # Values that are compiled in as constants, although the model computes them or is given them.
    pinned: dict[ir.Value, np.ndarray]
    # Empty operands of Concat, which are left out.
    empty: frozenset[ir.Value]
    norms: tuple[ir.Value, ...]
    # With the shape of the bounds. Both bounds of each are further inputs.
    fences: dict[ir.Value, tuple[int, ...]]

    @property
    def key(self) -> Hashable:
        pinned = tuple((value, array.shape, array.tobytes()) for value, array in self.pinned.items())
        return tuple(self.inputs.items()), pinned, self.empty, self.norms, tuple(self.fences.items())


class Recipes:
    """The two ways to compile a region for one set of inputs."""

    def __init__(self, region: Region, geometry: Geometry, capability: Capability) -> None:
        """Raises UnsuitableError if a node that computes on data exceeds a limit of the table."""
        self._region, self._geometry = region, geometry
        known = geometry.known
        self._empty = frozenset(value for value, shape in geometry.shapes.items() if 0 in shape)
        if any(value in self._empty for value in region.outputs):
            raise UnsuitableError("empty tensors can crash it")
        if not all(ranges.is_exact(known[value]) for value in region.outputs if value in known):
            raise UnsuitableError("integers above 2**24 are not exact")
        made = (value for value in known if value.const_value is None)
        doubtful = {value for value in made if value in self._empty or not ranges.is_exact(known[value])}
        self._fixed = set(doubtful)
        for node in region.nodes:
            results = [value for value in node.outputs if is_used(value)]
            reason = capability.exceeded_limit(Site(node, geometry))
            if all(value in known for value in results):
                # Shape arithmetic that OpenVINO would get wrong is replaced by its result.
                if reason or any(value in doubtful or value in self._empty for value in inputs_of(node)):
                    self._fixed.update(results)
            elif reason:
                raise UnsuitableError(f"{label_of(node)}: {reason}")
            variable = _VARIABLE_SETTINGS.get(node.op_type, ())
            settings = (
                Site(node).input(position) for position in settings_of(node) if position not in variable
            )
            self._fixed.update(value for value in settings if value is not None)

    def static(self, guards: Guards) -> Recipe:
        known = self._geometry.known
        small = {value for value, array in known.items() if array.size <= _MAX_STATIC_PIN}
        return self._recipe(guards, self._fixed | small, self._geometry.shapes.__getitem__)

    def dynamic(self, guards: Guards, shape_of: Callable[[ir.Value], PartialShape]) -> Recipe:
        return self._recipe(guards, self._fixed, shape_of)

    def _recipe(
        self, guards: Guards, fixed: set[ir.Value], shape_of: Callable[[ir.Value], PartialShape]
    ) -> Recipe:
        region, nodes = self._region, []
        needed = dict.fromkeys([*region.outputs, *guards.norms, *guards.fences])
        for node in reversed(region.nodes):
            if any(value in needed and value not in fixed for value in node.outputs):
                nodes.append(node)
                needed.update(dict.fromkeys(filter(None, read_by(node, self._empty))))
        return Recipe(
            nodes[::-1],
            {value: shape_of(value) for value in region.inputs if value in needed and value not in fixed},
            region.outputs,
            {v: self._geometry.known[v].copy() for v in needed if v in fixed and v.const_value is None},
            self._empty,
            tuple(guards.norms),
            {value: low.shape for value, (low, _) in guards.fences.items()},
        )


def read_by(node: ir.Node, empty: frozenset[ir.Value]) -> list[ir.Value | None]:
    """The node's inputs as OpenVINO gets them."""
    if node.op_type in ("Concat", "Dropout"):
        return [value for value in operands_of(node) if value not in empty]
    inputs = [None if node.op_type == "Resize" and value in empty else value for value in node.inputs]
    while inputs[-1] is None:
        inputs.pop()
    return inputs
