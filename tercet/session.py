"""InferenceSession: takes a model along its path, from loading to running."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tercet import registry
from tercet.errors import InputError, OptionError
from tercet.explain import Explanation
from tercet.feeds import Feeds, NodeArg, declared_shape
from tercet.graph.load import ModelSource, load
from tercet.graph.types import type_name
from tercet.options import ProviderList, RunOptions, SessionOptions
from tercet.overrides import Overrides
from tercet.prepare import prepare
from tercet.provider import CompiledRegion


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

        model = load(path_or_bytes)
        graph = model.graph
        self._overrides = Overrides(model, self._providers, self._options)
        self._feeds = Feeds([value for value in graph.inputs if not value.is_initializer()])
        declared = [(value.name or "", declared_shape(value)) for value in graph.outputs]
        self._executor, self._explain = prepare(model, self._providers, self._options)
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
            raise InputError(f"there is not enough memory for these inputs: {error}") from None
        return results if positions is None else [results[position] for position in positions]

    def _check(self, feed: Mapping[str, Any]) -> tuple[CompiledRegion, list[Any]]:
        if self._overrides.are_in(feed):
            return self._overrides.check(feed)
        arrays = self._feeds.arrays(feed)
        run = self._executor.shortcut(arrays)
        if self._feeds.are_plain:
            self._latest = ([(name, a.dtype, a.shape) for name, a in zip(self._feeds.names, arrays)], run)
        return run, arrays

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
