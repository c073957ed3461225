"""Runs a region: on OpenVINO where the shapes and the guards allow, and otherwise on the CPU provider."""

import functools
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ov_ep.executable import Executable
from ov_ep.geometry import Geometry, Surveyor
from ov_ep.guards import Guard, guards_of
from ov_ep.options import Target
from ov_ep.translate import PartialShape, translate
from tercet import registry
from tercet.errors import ProviderError, ProviderWarning
from tercet.feeds import declared_shape
from tercet.graph.layout import assign_layouts
from tercet.graph.nodes import constant_of, label_of, printable
from tercet.plan.lowering import PlanCache
from tercet.provider import CompiledRegion, Region
from tercet.tensor import Shape

# A model compiled for fixed shapes is faster, and holds its own re-laid weights. None is ever evicted, so
# that inputs of many shapes cannot cause endless compiling.
MAX_STATIC_MODELS = 4


def compile_region(region: Region, target: Target) -> CompiledRegion:
    runner = _Runner(region, target)
    return PlanCache(runner.surveyor.region, runner.bind)


class _Models:
    """The region's compiled models: static for the first shapes and for those that repeat, else dynamic."""

    def __init__(self, region: Region, outputs: Sequence[ir.Value], target: Target) -> None:
        self._region, self._outputs, self._target = region, outputs, target
        self._static: dict[tuple[Shape, ...], Executable] = {}
        self._dynamic: dict[tuple[PartialShape, ...], Executable] = {}
        self._lock = threading.Lock()

    def get(self, shapes: tuple[Shape, ...], is_repeat: bool) -> Executable:
        with self._lock:
            has_room = len(self._static) < (MAX_STATIC_MODELS if is_repeat else 1)
            if has_room and shapes not in self._static:
                self._static[shapes] = self._compile(shapes)
            if shapes in self._static:
                return self._static[shapes]
            partial = tuple(map(self._generalised, self._region.inputs, shapes))
            if partial not in self._dynamic:
                self._dynamic[partial] = self._compile(partial)
            return self._dynamic[partial]

    def _compile(self, shapes: Sequence[PartialShape]) -> Executable:
        return Executable(translate(self._region, shapes, self._outputs), self._target)

    def _generalised(self, value: ir.Value, shape: Shape) -> PartialShape:
        """`shape` without the extents that the model leaves free."""
        # The length of a list such as Expand's target is a rank, which OpenVINO must know.
        declared = list(shape) if value in self._region.deciding_inputs else declared_shape(value)
        if declared is None or len(declared) != len(shape):
            return (None,) * len(shape)
        return tuple(extent if extent == fixed else None for extent, fixed in zip(shape, declared))


class _Runner:
    """What the region's plans share."""

    def __init__(self, region: Region, target: Target) -> None:
        self.region, self.surveyor = region, Surveyor(region)
        guards = guards_of(region)
        watched = [g.value for g in guards if g.value.const_value is None and g.value not in region.inputs]
        self.outputs = list(dict.fromkeys([*region.outputs, *watched]))
        self.before, self.after = _by_position(guards, region.inputs), _by_position(guards, self.outputs)
        self._on_constants = [(array, g) for g in guards if (array := constant_of(g.value)) is not None]
        self.models = _Models(region, self.outputs, target)

    def bind(self, arrays: Sequence[np.ndarray]) -> CompiledRegion:
        geometry = self.surveyor.survey(arrays)
        passes = (guard.passes(array, geometry.shapes) for array, guard in self._on_constants)
        return _Plan(self, geometry) if geometry.suits_openvino and all(passes) else self.on_cpu

    @functools.cached_property
    def on_cpu(self) -> CompiledRegion:
        provider = registry.create(registry.CPU, {}, self.region.provider.session_options)
        region = replace(self.region, provider=provider, device_outputs=set(), layouts={})
        assign_layouts(region)
        return provider.compile(region)

    def report(self, error: RuntimeError) -> None:
        cause = printable(str(error).strip().rpartition("\n")[2])
        message = f"OpenVINO cannot run the region that starts at {label_of(self.region.nodes[0])}: {cause}"
        if self.region.provider.session_options.strict:
            raise ProviderError(f"strict is set, and {message}") from error
        warnings.warn(f"{message}; the CPU provider runs it instead", ProviderWarning, stacklevel=2)


def _by_position(guards: Sequence[Guard], values: Sequence[ir.Value]) -> list[tuple[int, Guard]]:
    return [(values.index(guard.value), guard) for guard in guards if guard.value in values]


class _Plan:
    """The region, for one set of input shapes."""

    def __init__(self, runner: _Runner, geometry: Geometry) -> None:
        self._runner, self._shapes = runner, geometry.shapes
        self._output_shapes = [geometry.shapes[value] for value in runner.outputs]
        self._has_run = self._has_failed = False
        self._settled: Executable | None = None

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        runner = self._runner
        if not self._has_failed and self._pass(runner.before, arrays):
            try:
                results = self._infer(arrays)
            except RuntimeError as error:
                runner.report(error)
                self._has_failed = True
            else:
                if self._pass(runner.after, results):
                    return results[: len(runner.region.outputs)]
        return runner.on_cpu(arrays)

    def _pass(self, guards: Sequence[tuple[int, Guard]], arrays: Sequence[np.ndarray]) -> bool:
        return all(guard.passes(arrays[position], self._shapes) for position, guard in guards)

    def _infer(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        executable = self._settled
        if executable is None:
            is_repeat, self._has_run = self._has_run, True
            executable = self._runner.models.get(tuple(array.shape for array in arrays), is_repeat)
            if is_repeat:
                self._settled = executable
        results = executable(arrays)
        if (shapes := [result.shape for result in results]) != self._output_shapes:
            raise RuntimeError(f"it gave the shapes {shapes} instead of {self._output_shapes}")
        return results
