"""Runs a region: on OpenVINO where the shapes and the guards allow, and otherwise on the CPU provider."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir

from ov_ep import input_shapes, runtime
from ov_ep.capability import Capability
from ov_ep.executable import Executable, Output
from ov_ep.geometry import Geometry, Surveyor, UnsuitableError
from ov_ep.guards import MAX_NORM, guards_for
from ov_ep.models import Models
from ov_ep.options import Target
from ov_ep.recipe import PartialShape, Recipe, Recipes
from tercet import memory, registry
from tercet.dtypes import FLOAT32
from tercet.errors import InputError, ProviderError, ProviderWarning
from tercet.graph.layout import assign_layouts
from tercet.graph.nodes import dtype_of, label_of
from tercet.host import HostProvider
from tercet.memory import DeviceArray, to_host
from tercet.ops import definition_of
from tercet.plan.lowering import PlanCache
from tercet.provider import CompiledRegion, Provider, Region

# Inputs without a static model try again for one after this many calls.
CALLS_BEFORE_EVICTING = 64


def compile_region(region: Region, target: Target, capability: Capability) -> CompiledRegion:
    runner = _Runner(region, target, capability)
    if len(region.shape_nodes) == len(region.nodes):
        return lambda arrays, targets=(): runner.on_cpu(arrays)  # type: ignore[misc]
    plans = PlanCache(region, runner.bind)
    shapes: list[Any] = [input_shapes.partial_shape(value, runner.bounds) for value in region.inputs]
    is_fixed = all(shape is not None and all(isinstance(e, int) for e in shape) for shape in shapes)
    if is_fixed and not region.deciding_inputs and all(value.is_graph_input() for value in region.inputs):
        # What is wrong with these shapes is an error of the call that has them.
        with contextlib.suppress(InputError, MemoryError):
            plan: Any = plans.plan_for([SimpleNamespace(shape=shape) for shape in shapes])
            plan.compile()
    return plans


class _Runner:
    """What the region's plans share."""

    def __init__(self, region: Region, target: Target, capability: Capability) -> None:
        self.region, self.capability, self.models = region, capability, Models(target)
        self._surveyor = Surveyor(region)
        region.deciding_inputs = self._surveyor.region.deciding_inputs
        graph = region.nodes[0].graph
        assert graph is not None
        is_body = graph.meta.get("is_body", False)
        self.bounds = {} if is_body else target.bounds
        # The CPU provider's workers spin after a job, on the cores that OpenVINO is about to need.
        self.rest_workers = (
            registry.host_provider().rest if is_body or len(region.nodes) < len(graph) else None
        )

    def bind(self, arrays: Sequence[Any]) -> CompiledRegion:
        for value, array in zip(self.region.inputs, arrays):
            input_shapes.require_within(value, array.shape, self.bounds)
        return _Plan(self, self._surveyor.survey(arrays))

    @functools.cached_property
    def _cpu(self) -> CompiledRegion:
        options = self.region.provider.session_options
        provider: Provider = registry.create(registry.CPU, {}, options)
        if definition_of(self.region.nodes[0]).is_cold:
            provider = HostProvider(options, prepare=NotImplemented)
        region = replace(self.region, provider=provider, layouts={})
        if provider.takes_layouts:
            assign_layouts(region)
        return provider.compile(region)

    def on_cpu(self, arrays: Sequence[Any]) -> list[Any]:
        return self._cpu([to_host(array) for array in arrays])

    def report(self, error: RuntimeError) -> None:
        cause = runtime.cause_of(error)
        message = f"OpenVINO cannot run the region that starts at {label_of(self.region.nodes[0])}: {cause}"
        if self.region.provider.session_options.strict:
            raise ProviderError(f"strict is set, and {message}") from error
        self.region.fallback = f"OpenVINO failed: {cause}"
        warnings.warn(f"{message}; the CPU provider runs it instead", ProviderWarning, stacklevel=2)


class _Plan:
    """The region, for one set of input shapes. It refers weakly to its model, which the cache may drop."""

    def __init__(self, runner: _Runner, geometry: Geometry) -> None:
        self._runner, region = runner, runner.region
        self._model: tuple[Any, list[int]] = (lambda: None, [])
        # Counts down to the next try for a static model, and is negative once there is no need.
        self._wait, self._idle_since, self._is_usable = -1, 0, True
        try:
            recipes = Recipes(region, geometry, runner.capability)
            guards = guards_for(region, geometry)
        except UnsuitableError as error:
            region.fallback, self._is_usable = str(error), False
            return

        def free(value: ir.Value) -> PartialShape:
            # The length of a list such as Expand's target is a rank, which OpenVINO must know.
            shape = geometry.shapes[value]
            return shape if value in geometry.known else input_shapes.generalised(value, shape, runner.bounds)

        self._static, self._dynamic = recipes.static(guards), recipes.dynamic(guards, free)
        self._checks = [(region.inputs.index(value), passes) for value, passes in guards.inputs]
        self._bounds = [bound for pair in guards.fences.values() for bound in pair]
        self._outputs = [Output.of(geometry.shapes.get(value), dtype_of(value)) for value in region.outputs]
        self._reports = len(guards.norms) + len(guards.fences)
        self._outputs += [Output.of((self._reports,), FLOAT32)] if self._reports else []

    def compile(self) -> None:
        if self._is_usable:
            try:
                self._choose()
            except RuntimeError as error:
                self._give_up(error)

    def __call__(self, arrays: Sequence[Any], targets: Sequence[memory.Target] = ()) -> list[Any]:
        runner = self._runner
        if not self._is_usable:
            return runner.on_cpu(arrays)
        for position, passes in self._checks:
            if not passes(to_host(arrays[position])):
                return runner.on_cpu(arrays)
        try:
            results = self._infer(arrays, targets)
        except UnsuitableError as error:
            runner.region.fallback = str(error)
            return runner.on_cpu(arrays)
        except RuntimeError as error:
            self._give_up(error)
            return runner.on_cpu(arrays)
        if self._reports:
            for report in results.pop().tolist():
                if not 0 <= report <= MAX_NORM:
                    return runner.on_cpu(arrays)
        return results

    def _give_up(self, error: RuntimeError) -> None:
        self._runner.report(error)
        self._is_usable = False

    def _infer(self, arrays: Sequence[Any], targets: Sequence[memory.Target]) -> list[Any]:
        runner, (reference, positions) = self._runner, self._model
        executable = reference()
        if executable is None or self._wait >= 0:
            executable, positions = self._choose()
        executable.last_used = next(runner.models.clock)
        if runner.rest_workers:
            runner.rest_workers()
        on_device = list(map(_placed, targets, self._outputs)) if targets else ()
        return executable([arrays[p] for p in positions] + self._bounds, self._outputs, on_device)

    def _choose(self) -> tuple[Executable, list[int]]:
        """The first shapes get a static model, and others a dynamic one until they repeat."""
        models, (reference, positions) = self._runner.models, self._model
        if self._wait == 0:
            if (executable := models.specialised(self._static, self._idle_since)) is not None:
                self._wait = -1
                return self._adopt(executable, self._static)
            self._wait, self._idle_since = CALLS_BEFORE_EVICTING, next(models.clock)
        self._wait = max(self._wait - 1, 0)
        if (executable := reference()) is not None:
            return executable, positions
        executable, is_static = models.first(self._static, self._dynamic)
        self._wait = -1 if is_static else self._wait
        return self._adopt(executable, self._static if is_static else self._dynamic)

    def _adopt(self, executable: Executable, recipe: Recipe) -> tuple[Executable, list[int]]:
        positions = [self._runner.region.inputs.index(value) for value in recipe.inputs]
        self._model = weakref.ref(executable), positions
        return executable, positions


def _placed(target: memory.Target, output: Output) -> DeviceArray | None:
    if target is None or output.shape is None:
        return None
    if not isinstance(target, DeviceArray):
        return target.empty(output.shape, output.dtype)
    return target if (target.shape, target.dtype) == (output.shape, output.dtype) else None
