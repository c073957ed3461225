"""Checks on values, for what the capability table cannot know. A call that fails one runs on the CPU.

OpenVINO is right while integers are small, indices are in range and floats are finite. For each set of input
shapes, bounds are carried through the region, and a guard goes wherever they stop proving that.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ov_ep import capability, intervals, ranges
from ov_ep.geometry import Geometry, Site, UnsuitableError, operands_of
from ov_ep.intervals import ANYTHING, UNIT, Interval, around_zero
from ov_ep.ranges import MAX_EXACT_INTEGER, MAX_FLOAT
from tercet.graph.nodes import dtype_of, is_used, label_of
from tercet.provider import Region

# Far above the activations of real networks, and far enough below overflow for many layers to follow.
MAX_NORM = 2.0**32
# Integer inputs get the largest of these bounds under which all arithmetic on them stays exact.
_INTEGER_BOUNDS = tuple(1 << bits for bits in (24, 23, 20, 16, 12, 8, 4))
# A product's input is watched a little before overflow, since a guard on its result would undo a fusion.
_MAX_PRODUCT = 2.0**120
# Further out, rounding decides which pixels a position falls between.
_MAX_GRID_COORDINATE = 16
_MAX_BOX_COORDINATE = 1 << 16

# These treat NaN and infinity as the CPU provider does. Any other operator is assumed not to.
_KEEP_NON_FINITE = frozenset(
    f"{capability.VIEWS} {capability.GATHERS} Slice Split Concat Tile Pad Where DepthToSpace SpaceToDepth "
    "ConstantOfShape Add Sub Mul Neg Abs Sum IsNaN IsInf".split()
)
_KEEP_INFINITY = frozenset(capability.COMPARISONS.split())
# These go wrong only where a whole row is -inf, and their result then shows it.
_SHOW_MINUS_INFINITY = ("Softmax", "ReduceMax")
_REARRANGE = frozenset(capability.VIEWS.split())
_PRODUCTS = frozenset(capability.PRODUCTS.split())


@dataclass
class Guards:
    # Inputs of the region, which the host checks beforehand.
    inputs: list[tuple[ir.Value, Callable[[np.ndarray], bool]]] = field(default_factory=list)
    # Floats whose Euclidean norm OpenVINO itself reports. It must be at most MAX_NORM, so NaN fails.
    norms: list[ir.Value] = field(default_factory=list)
    # Values that OpenVINO compares with these bounds. Readers get 0 for what is outside, so none can crash.
    fences: dict[ir.Value, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)


class _InexactError(UnsuitableError):
    pass


def guards_for(region: Region, geometry: Geometry) -> Guards:
    """Raises UnsuitableError where no guard would do."""
    for bound in _INTEGER_BOUNDS[:-1]:
        try:
            return _Proof(region, geometry, bound).guards
        except _InexactError:
            continue
    return _Proof(region, geometry, _INTEGER_BOUNDS[-1]).guards


def _keeps_non_finite(node: ir.Node) -> bool:
    is_idle_cast = node.op_type == "Cast" and dtype_of(node.outputs[0]).kind == "f"
    return is_idle_cast or node.op_type in _KEEP_NON_FINITE


def _exposed(region: Region) -> set[ir.Value]:
    """The floats on a path to an operator that mishandles NaN or infinity."""
    exposed: set[ir.Value] = set()
    for node in reversed(region.nodes):
        if not _keeps_non_finite(node) or any(value in exposed for value in node.outputs):
            exposed.update(value for value in operands_of(node) if dtype_of(value).kind == "f")
    return exposed


def _are_boxes(boxes: np.ndarray) -> bool:
    is_near = ranges.is_within(boxes, -_MAX_BOX_COORDINATE, _MAX_BOX_COORDINATE)
    return is_near and bool((boxes[:, :2] <= boxes[:, 2:]).all())


def _is_between(array: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    return bool(((low <= array) & (array <= high)).all())


class _Proof:
    def __init__(self, region: Region, geometry: Geometry, integer_bound: int) -> None:
        self.guards = Guards()
        self._geometry, self._integer_bound = geometry, integer_bound
        self._inputs, self._exposed = set(region.inputs), _exposed(region)
        self._bounds: dict[ir.Value, Interval] = {}
        self._input_bounds: dict[ir.Value, Interval] = {}
        # Values made with a huge constant, as attention masks are. No bound on their norm would hold.
        self._masks: set[ir.Value] = set()
        for node in region.nodes:
            if not all(value in geometry.known for value in node.outputs if is_used(value)):
                self._visit(Site(node, geometry))
        for value, (low, high) in self._input_bounds.items():
            self.guards.inputs.append((value, functools.partial(ranges.is_within, low=low, high=high)))

    def _of(self, value: ir.Value) -> Interval:
        if value not in self._bounds:
            self._enter(value)
        return self._bounds[value]

    def _enter(self, value: ir.Value) -> None:
        dtype = dtype_of(value)
        if value in self._geometry.known:
            self._bounds[value] = Interval(*ranges.extremes(value, self._geometry.known[value]))
            if dtype.kind == "f" and not self._bounds[value].magnitude <= MAX_NORM:
                self._masks.add(value)
        elif dtype.kind == "b" or 0 in self._geometry.shapes[value]:
            self._bounds[value] = UNIT
        elif dtype.itemsize == 1:
            self._bounds[value] = Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)
        elif dtype.kind == "i":
            self._bounds[value] = self._input_bounds[value] = around_zero(self._integer_bound)
        else:
            self._bounds[value] = ANYTHING
            if value in self._exposed:
                self._watch(value)

    def _visit(self, site: Site) -> None:
        node, operands = site.node, operands_of(site.node)
        self._confine_positions(site)
        is_faithful = _keeps_non_finite(node)
        for value in operands:
            if dtype_of(value).kind == "i" and not self._of(value).magnitude <= MAX_EXACT_INTEGER:
                raise _InexactError(f"{label_of(node)}: integers above 2**24 are not exact")
            if not (self._of(value).is_finite or is_faithful or _tolerates(node, self._of(value))):
                self._watch(value)
        is_clean = all(self._of(value).is_finite for value in operands)
        for position, value in enumerate(node.outputs):
            kind = dtype_of(value).kind
            if kind == "b":
                self._bounds[value] = UNIT
            elif not is_used(value):
                continue
            elif kind == "i":
                self._bounds[value] = self._integer_result(site, position)
            else:
                self._float_result(site, value, is_faithful, is_clean)

    def _result(self, site: Site) -> Interval:
        return intervals.result_of(site, *map(self._of, operands_of(site.node)))

    def _integer_result(self, site: Site, position: int) -> Interval:
        op_type = site.node.op_type
        if op_type == capability.NMS:
            result = Interval(0, max(site.shape(1)))
        elif op_type in ("ArgMax", "ArgMin") or (op_type, position) == ("TopK", 1):
            result = Interval(0, site.shape(0)[site.get("axis")] - 1)
        else:
            result = self._result(site)
        if not result.magnitude <= MAX_EXACT_INTEGER:
            raise _InexactError(f"{label_of(site.node)}: integers above 2**24 are not exact")
        return result

    def _float_result(self, site: Site, value: ir.Value, is_faithful: bool, is_clean: bool) -> None:
        node, operands = site.node, operands_of(site.node)
        self._bounds[value] = result = self._result(site)
        is_huge_fill = node.op_type in ("ConstantOfShape", "Pad") and not result.magnitude <= MAX_NORM
        is_mask = is_huge_fill or any(operand in self._masks for operand in operands)
        if is_mask and is_faithful:
            self._masks.add(value)
        if is_faithful and (value not in self._exposed or not is_clean or is_huge_fill):
            return
        if not is_clean:
            self._watch(value)
        elif not result.magnitude <= (_MAX_PRODUCT if node.op_type in _PRODUCTS else MAX_FLOAT):
            for operand in operands:
                if operand not in self._masks and self._of(operand).magnitude > MAX_NORM:
                    self._watch(operand)
            self._bounds[value] = self._result(site)
            if not self._bounds[value].is_finite:
                self._watch(value)

    def _watch(self, value: ir.Value) -> None:
        if value in self._masks or value in self._geometry.known:
            self._confine(value, -MAX_FLOAT, MAX_FLOAT)
        else:
            self.guards.norms.append(value)
            self._narrow(value, -MAX_NORM, MAX_NORM)

    def _narrow(self, value: ir.Value, low: float, high: float) -> None:
        old = self._bounds[value]
        # With NaN as their second argument, these give the first.
        self._bounds[value] = Interval(max(low, old.low), min(high, old.high))

    def _confine(self, value: ir.Value, low: float | np.ndarray, high: float | np.ndarray) -> None:
        """Bounds that are arrays run along the value's last axis."""
        bounds, is_uniform = self._of(value), np.ndim(high) == 0
        if np.max(low) <= bounds.low and bounds.high <= np.min(high):
            return
        lows, highs = (np.asarray(bound, dtype_of(value)) for bound in (low, high))
        source = value
        while is_uniform and source not in self._inputs and (node := source.producer()) is not None:
            if node.op_type not in _REARRANGE:
                break
            source = operands_of(node)[0]
        if is_uniform and source in self._input_bounds:
            old = self._input_bounds[source]
            self._input_bounds[source] = Interval(max(lows.item(), old.low), min(highs.item(), old.high))
        elif value in self._geometry.known or value in self._inputs:
            self._require(value, functools.partial(_is_between, low=lows, high=highs))
        else:
            old_lows, old_highs = self.guards.fences.get(value, (lows, highs))
            lows, highs = np.maximum(lows, old_lows), np.minimum(highs, old_highs)
            self.guards.fences[value] = np.asarray(lows), np.asarray(highs)
        self._narrow(value, float(np.min(low)), float(np.max(high)))

    def _require(self, value: ir.Value, passes: Callable[[np.ndarray], bool]) -> None:
        if value not in self._geometry.known:
            self.guards.inputs.append((value, passes))
        elif not passes(self._geometry.known[value]):
            raise UnsuitableError("a constant is outside the range that it is right for")

    def _confine_positions(self, site: Site) -> None:
        """OpenVINO reads zeros, or other memory, where an index is out of range."""
        op_type, operands = site.node.op_type, operands_of(site.node)
        if op_type in ("Gather", "GatherElements", "ScatterElements"):
            extent = site.shape(0)[site.get("axis")]
            # With a reduction, an index that counts from the end can crash ScatterElements.
            self._confine(operands[1], 0 if op_type == "ScatterElements" else -extent, extent - 1)
        elif op_type in ("GatherND", "ScatterND"):
            extents = np.array(site.shape(0)[site.get("batch_dims", 0) :][: site.shape(1)[-1]])
            self._confine(operands[1], -extents, extents - 1)
        elif op_type == "RoiAlign":
            self._require(operands[1], _are_boxes)
            self._confine(operands[2], 0, site.shape(0)[0] - 1)
        elif op_type == "GridSample":
            self._confine(operands[1], -_MAX_GRID_COORDINATE, _MAX_GRID_COORDINATE)
        elif op_type == "Cast" and (dtype_of(operands[0]).kind, dtype_of(site.node.outputs[0]).kind) == (
            "f",
            "i",
        ):
            self._confine(operands[0], -self._integer_bound, self._integer_bound)


def _tolerates(node: ir.Node, bounds: Interval) -> bool:
    if node.op_type in _SHOW_MINUS_INFINITY:
        return bounds.high < math.inf
    return node.op_type in _KEEP_INFINITY and not bounds.may_be_nan
