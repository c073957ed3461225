"""Writes a recipe as an OpenVINO model. Inputs and outputs go by position, and weights are shared."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir

from ov_ep import reader, runtime
from ov_ep.geometry import Geometry, Site, operands_of
from ov_ep.recipe import PartialShape, Recipe, read_by
from ov_ep.spelt_out import spelling_of
from tercet.graph.nodes import constant_of, dtype_of

# The reader must see small constants, such as axes. Larger ones bypass it.
_MAX_INLINE_CONSTANT = 64
# With one input, these are that input.
_IDENTITIES = ("Identity", "Dropout", "Concat", "Sum", "Mean", "Max", "Min")
# What a breached fence reports. No norm is negative.
_BREACH = np.float32(-1)


def shareable(array: np.ndarray) -> np.ndarray:
    """The same memory, marked writable. OpenVINO only reads it, but refuses to share a read-only array."""
    if array.flags.writeable:
        return array
    interface = array.__array_interface__
    alias = {**interface, "data": (interface["data"][0], False)}
    return np.asarray(SimpleNamespace(__array_interface__=alias, owner=array))


def translate(recipe: Recipe, has_float32_range: bool = True) -> Any:
    """The model takes the recipe's inputs, and then the two bounds of each fence.

    If the recipe has guards, a last output holds each norm, and for each fence 0 or a negative number.
    """
    ov, ops, graph = runtime.openvino(), runtime.operations(), _Graph(recipe)
    reports = [_norm(graph.output(value), has_float32_range) for value in recipe.norms]
    parameters = list(graph.parameters)
    for value, shape in recipe.fences.items():
        low, high = (_parameter(shape, dtype_of(value)) for _ in range(2))
        parameters += [low, high]
        reports.append(_fence(graph.output(value), low, high, dtype_of(value)))
    outputs = [graph.output(value) for value in recipe.outputs]
    if reports:
        outputs.append(ops.concat([ops.reshape(each, np.array([1]), False) for each in reports], 0))
    model = ov.Model([ops.result(output) for output in outputs], parameters, "region")
    # Its cache on disk goes by names too, and those that it makes up differ from run to run.
    for position, operation in enumerate(model.get_ordered_ops()):
        operation.set_friendly_name(f"node{position}")
        for port in operation.outputs():
            port.get_tensor().set_names(set())
    # A buffer on a device can only be bound by name.
    for role, ports in (("input", model.inputs), ("output", model.outputs)):
        for position, port in enumerate(ports):
            port.get_tensor().add_names({f"{role}{position}"})
    model.validate_nodes_and_infer_types()
    return model


def _parameter(shape: PartialShape, dtype: np.dtype) -> Any:
    ov = runtime.openvino()
    extents = [
        ov.Dimension(*e) if isinstance(e, tuple) else ov.Dimension(-1 if e is None else e) for e in shape
    ]
    return runtime.operations().parameter(ov.PartialShape(extents), dtype)


def _all_axes(x: Any) -> np.ndarray:
    return np.arange(x.get_partial_shape().rank.get_length())


def _norm(x: Any, has_float32_range: bool) -> Any:
    ops = runtime.operations()
    # In float16 the norm of an ordinary image overflows. A mean still shows NaN and infinity.
    return ops.reduce_l2(x, _all_axes(x)) if has_float32_range else ops.abs(ops.reduce_mean(x, _all_axes(x)))


def _fence(x: Any, low: Any, high: Any, dtype: np.dtype) -> Any:
    ops, readers = runtime.operations(), x.get_target_inputs()
    # Its >= is true of NaN, and its <= is not.
    is_inside = ops.logical_and(ops.less_equal(low, x), ops.less_equal(x, high)).output(0)
    reader.redirect(readers, ops.select(is_inside, x, ops.constant(np.zeros((), dtype))).output(0))
    verdicts = ops.select(is_inside, np.float32(0), _BREACH)
    return ops.reduce_min(verdicts, _all_axes(is_inside))


class _Graph:
    """OpenVINO's output for each value. Runs of nodes that share an opset go through its reader together."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.parameters = [_parameter(shape, dtype_of(value)) for value, shape in recipe.inputs.items()]
        self._outputs = {value: each.output(0) for value, each in zip(recipe.inputs, self.parameters)}
        self._aliases: dict[ir.Value, ir.Value] = {}
        self._steps: list[reader.Step] = []
        self._opsets: frozenset[int] = frozenset()
        for position, node in enumerate(recipe.nodes):
            self._position = position
            self._add(node)
        self._position = len(recipe.nodes)
        self._flush()

    def output(self, value: ir.Value) -> Any:
        value = self._aliases.get(value, value)
        if value not in self._outputs:
            array = np.require(self._array(value), requirements=["C", "A"])
            is_large = array.size > _MAX_INLINE_CONSTANT
            constant = runtime.openvino().op.Constant(shareable(array), shared_memory=is_large)
            self._outputs[value] = constant.output(0)
        return self._outputs[value]

    def _array(self, value: ir.Value) -> np.ndarray | None:
        return self._recipe.pinned.get(value, constant_of(value))

    def _add(self, node: ir.Node) -> None:
        inputs = [v and self._aliases.get(v, v) for v in read_by(node, self._recipe.empty)]
        if node.op_type in _IDENTITIES and len(inputs) == 1 and inputs[0] is not None:
            self._aliases[node.outputs[0]] = inputs[0]
        elif spell := spelling_of(node):
            self._flush()
            site = Site(node, Geometry(known=self._recipe.pinned))
            made = spell(site, *map(self.output, operands_of(node)))
            self._outputs.update(zip(node.outputs, made if isinstance(made, list) else made.outputs()))
        else:
            opsets = reader.opsets_of(node)
            if not self._opsets & opsets:
                self._flush()
            self._opsets = self._opsets & opsets or opsets
            self._steps.append((node, inputs))

    def _flush(self) -> None:
        if not self._steps:
            return
        recipe, steps = self._recipe, self._steps
        made = dict.fromkeys(value for node, _ in steps for value in node.outputs)
        later = (value for node in recipe.nodes[self._position :] for value in node.inputs if value)
        needed = {self._aliases.get(v, v) for v in (*later, *recipe.outputs, *recipe.norms, *recipe.fences)}
        wanted = [value for value in made if value in needed]
        read = (value for _, inputs in steps for value in inputs if value is not None and value not in made)
        sources = {value: self._source(value) for value in read}
        self._outputs.update(zip(wanted, reader.read(steps, min(self._opsets), sources, wanted)))
        self._steps, self._opsets = [], frozenset()

    def _source(self, value: ir.Value) -> Any:
        array = self._array(value)
        return array if array is not None and array.size <= _MAX_INLINE_CONSTANT else self.output(value)
