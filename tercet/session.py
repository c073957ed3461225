"""InferenceSession: takes a model along its path, from loading to running."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tercet import registry
from tercet.errors import InputError, OptionError
from tercet.execute import Executor
from tercet.explain import Explanation, explain
from tercet.feeds import Feeds, NodeArg, declared_shape
from tercet.graph.check import type_name
from tercet.graph.layout import NodeLayout, assign_layouts
from tercet.graph.load import ModelSource, load
from tercet.graph.partition import partition
from tercet.graph.simplify import simplify
from tercet.options import ProviderList, RunOptions, SessionOptions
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

        graph = load(path_or_bytes).graph
        self._feeds = Feeds(graph)
        declared = [declared_shape(value) for value in graph.outputs]
        nodes = list(graph)
        removed = simplify(graph)
        self._outputs = [
            NodeArg(
                value.name or "", type_name(value), (declared_shape(value) if shape is None else shape) or []
            )
            for value, shape in zip(graph.outputs, declared)
        ]
        self._output_positions = {output.name: position for position, output in enumerate(self._outputs)}

        parts = partition(graph, self._providers)
        layouts: dict[Any, NodeLayout] = {}
        for region in parts.regions:
            layouts |= assign_layouts(region) if region.provider.takes_layouts else {}
        self._explanation = explain(nodes, removed, parts, layouts)
        self._executor = Executor(self._feeds.values, parts.regions, graph.outputs)
        # The name, type and shape of each input of the latest call, and what ran it.
        self._latest: tuple[Sequence[tuple[str, np.dtype, tuple]], CompiledRegion | None] = ((), None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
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
                arrays = self._feeds.arrays(input_feed)
                run = self._executor.shortcut(arrays)
                if object not in self._feeds.types:
                    self._latest = ([(n, a.dtype, a.shape) for n, a in zip(self._feeds.names, arrays)], run)
            results = run(arrays)
        except MemoryError as error:
            raise InputError(f"there is not enough memory for these inputs: {error}") from None
        return results if positions is None else [results[position] for position in positions]

    def _positions(self, names: Sequence[str]) -> list[int]:
        try:
            if not isinstance(names, str):
                return [self._output_positions[name] for name in names]
        except (KeyError, TypeError):
            pass
        raise InputError(f"cannot return {names!r}; pass None, or a list from {list(self._output_positions)}")

    def explain(self) -> Explanation:
        """Where each node of the model runs, in which layout, and why."""
        return Explanation(self._explanation)

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._feeds.arguments)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._outputs)

    def get_providers(self) -> list[str]:
        return [provider.name for provider in self._providers]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {provider.name: dict(provider.options) for provider in self._providers}

    def get_session_options(self) -> SessionOptions:
        return copy.copy(self._options)
