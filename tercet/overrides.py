"""Initializers that are also inputs, and so can be overridden.

They count as constants, which is what makes weights fast. A call that feeds some gets a second copy of the
model, prepared on first use, in which those are inputs.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tercet.execute import Executor
from tercet.feeds import Feeds
from tercet.options import SessionOptions
from tercet.prepare import prepare
from tercet.provider import Provider

# Before this IR version every initializer had to be listed as an input, and none could be overridden.
_FIRST_IR_VERSION = 4
_MAX_VARIANTS = 4


class Overrides:
    def __init__(self, model: ir.Model, providers: Sequence[Provider], options: SessionOptions) -> None:
        listed = [value for value in model.graph.inputs if value.is_initializer()]
        self.arguments = Feeds(listed).arguments if model.ir_version >= _FIRST_IR_VERSION else []
        self._names = frozenset(argument.name for argument in self.arguments)
        if self._names:
            variant = functools.partial(_variant, model.clone(), providers, options)
            self._variant = functools.lru_cache(_MAX_VARIANTS)(variant)
        for value in listed:
            assert value.const_value is not None
            value.shape = ir.Shape(value.const_value.shape.numpy())

    def are_in(self, feed: object) -> bool:
        return isinstance(feed, Mapping) and not self._names.isdisjoint(feed)

    def check(self, feed: Mapping[str, Any]) -> tuple[Executor, list[Any]]:
        feeds, executor = self._variant(self._names.intersection(feed))
        return executor, feeds.arrays(feed)

    def close(self) -> None:
        if self._names:
            self._names = frozenset()
            del self._variant


def _variant(
    original: ir.Model, providers: Sequence[Provider], options: SessionOptions, names: frozenset[str]
) -> tuple[Feeds, Executor]:
    model = original.clone()
    for name, value in list(model.graph.initializers.items()):
        if name in names:
            model.graph.initializers.pop(name).const_value = None
        elif value.const_value is not None:
            value.shape = ir.Shape(value.const_value.shape.numpy())
    feeds = Feeds([value for value in model.graph.inputs if not value.is_initializer()])
    return feeds, prepare(model, providers, options)[0]
