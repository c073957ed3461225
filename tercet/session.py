"""InferenceSession: takes a model along its path, from loading to running."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tercet import registry
from tercet.binding import IOBinding
from tercet.errors import Error, InputError, OptionError
from tercet.execute import Executor
from tercet.explain import Explanation
from tercet.feeds import Feeds, NodeArg, declared_shape
from tercet.graph.load import ModelSource, load
from tercet.graph.types import type_name
from tercet.memory import DeviceArray
from tercet.options import ProviderList, RunOptions, SessionOptions
from tercet.overrides import Overrides
from tercet.prepare import prepare
from tercet.provider import CompiledRegion
from tercet.values import OrtValue


class InferenceSession:
    """A model that is ready to run. `run` may be called from several threads at once.

    `providers` takes the place of the list in `sess_options`.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise OptionError(
                f"sess_options must be a tercet.SessionOptions, not {type(sess_options).__name__}"
            )
        self._options = copy.copy(sess_options) or SessionOptions()
        listed = providers or self._options.providers
        if provider_options:
            if len(provider_options) != len(listed or ()):
                raise OptionError("provider_options needs one dict for each provider")
            listed = list(zip(listed or (), provider_options))  # type: ignore[arg-type]
        self._providers = registry.resolve(listed, self._options)
        self._memories = {p.memory.location: p.memory for p in self._providers if p.memory}

        model = load(path_or_bytes)
        graph = model.graph
        self._overrides = Overrides(model, self._providers, self._options)
        self._feeds = Feeds([value for value in graph.inputs if not value.is_initializer()])
        declared = [(value.name or "", declared_shape(value)) for value in graph.outputs]
        executor, self._explain = prepare(model, self._providers, self._options)
        self._prepared: Executor | None = executor
        self._outputs = [
            NodeArg(name, type_name(value.type), (declared_shape(value) if shape is None else shape) or [])
            for value, (name, shape) in zip(graph.outputs, declared)
        ]
        self._output_positions = {output.name: position for position, output in enumerate(self._outputs)}
        # The name, type and shape of each input of the latest call, and what ran it.
        self._latest: tuple[Sequence[tuple[str, np.dtype, tuple]], CompiledRegion | None] = ((), None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, as new arrays."""
        # A call like the one before skips the checks that it has already passed.
        expected, run = self._latest
        arrays = []
        if type(input_feed) is dict and len(input_feed) == len(expected):
            for name, dtype, shape in expected:
                array = input_feed.get(name)
                if type(array) is not np.ndarray or array.dtype is not dtype or array.shape != shape:
                    break
                if not array.flags.carray:
                    array = np.require(array, requirements=["C", "A"])
                arrays.append(array)
        positions = self._positions(output_names) if output_names else None
        try:
            if run is None or len(arrays) != len(expected) or not arrays:
                run, arrays = self._check(input_feed)
            results = run(arrays)
        except MemoryError as error:
            raise _too_large(error) from None
        return results if positions is None else [results[position] for position in positions]

    def _check(self, feed: Mapping[str, Any]) -> tuple[CompiledRegion, list[Any]]:
        executor, arrays = self._admit(feed)
        if executor is not self._prepared or DeviceArray in map(type, arrays):
            return executor, arrays
        run = executor.shortcut(arrays)
        if self._feeds.are_plain:
            self._latest = ([(name, a.dtype, a.shape) for name, a in zip(self._feeds.names, arrays)], run)
        return run, arrays

    @property
    def _executor(self) -> Executor:
        if (executor := self._prepared) is None:
            raise Error("this session has been closed")
        return executor

    def _admit(self, feed: Mapping[str, Any]) -> tuple[Executor, list[Any]]:
        executor = self._executor
        if self._overrides.are_in(feed):
            executor, arrays = self._overrides.check(feed)
        else:
            arrays = self._feeds.arrays(feed)
        return executor, [self._adopted(a) if type(a) is DeviceArray else a for a in arrays]

    def _adopted(self, array: DeviceArray) -> DeviceArray:
        """The same array, handled by this session's provider if one is on that device."""
        memory = self._memories.get(array.memory.location, array.memory)
        return array if memory is array.memory else replace(array, memory=memory)

    def _require_input(self, name: str) -> None:
        if not self._overrides.are_in({name: None}):
            self._feeds.require(name)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """The outputs are complete when this returns."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InputError("run_with_iobinding takes what this session's io_binding() returns")
        try:
            iobinding._run()
        except MemoryError as error:
            raise _too_large(error) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, and as in ONNX Runtime the outputs are on the host."""
        return [OrtValue(value) for value in self.run(output_names, input_dict_ort_values, run_options)]

    def close(self) -> None:
        """Gives the session's memory back now. Values that it has returned stay valid."""
        # Explaining needs the graph, and with it every weight.
        self._explain = functools.partial(Explanation, self.explain())
        self._prepared, self._latest = None, ((), None)
        self._overrides.close()
        for provider in self._providers:
            provider.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _positions(self, names: Sequence[str]) -> list[int]:
        try:
            if not isinstance(names, str):
                return [self._output_positions[name] for name in names]
        except (KeyError, TypeError):
            pass
        raise InputError(f"cannot return {names!r}; pass None, or a list from {list(self._output_positions)}")

    def explain(self) -> Explanation:
        """Where each node of the model runs, in which layout, and why."""
        return self._explain()

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._feeds.arguments)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._overrides.arguments)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._outputs)

    def get_providers(self) -> list[str]:
        return [provider.name for provider in self._providers]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {provider.name: dict(provider.options) for provider in self._providers}

    def get_session_options(self) -> SessionOptions:
        return copy.copy(self._options)


def _too_large(error: MemoryError) -> InputError:
    return InputError(f"there is not enough memory for these inputs: {error}")
