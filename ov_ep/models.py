"""A region's compiled models, in bounded caches. Compiling takes seconds, so nothing may cause it endlessly."""

import itertools
import threading
from collections.abc import Hashable

from ov_ep.executable import Executable
from ov_ep.geometry import UnsuitableError
from ov_ep.options import Target
from ov_ep.recipe import Recipe
from ov_ep.translate import translate

# Each holds its own re-laid weights.
MAX_STATIC_MODELS = 4
MAX_DYNAMIC_MODELS = 4


class Models:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._static: dict[Hashable, Executable] = {}
        self._dynamic: dict[Hashable, Executable] = {}
        # Dynamic models that did not compile, which every new shape would otherwise try again.
        self._failures: dict[Hashable, str] = {}
        self._lock = threading.Lock()
        # Stamps each use of a model.
        self.clock = itertools.count(1)

    def first(self, static: Recipe, dynamic: Recipe) -> tuple[Executable, bool]:
        """The model for inputs that have not come before, and whether it is static."""
        with self._lock:
            if self._target.is_static or not self._static or static.key in self._static:
                executable = self._get(self._static, static, MAX_STATIC_MODELS, next(self.clock))
                assert executable is not None
                return executable, True
            try:
                # Inputs whose settings are compiled in may each need a dynamic model of their own.
                executable = self._get(self._dynamic, dynamic, MAX_DYNAMIC_MODELS, 0)
            except RuntimeError:
                # Some graphs compile only for fixed shapes.
                if (executable := self._get(self._static, static, MAX_STATIC_MODELS, 0)) is None:
                    raise
                return executable, True
            if executable is None:
                raise UnsuitableError(
                    "its settings, such as repeats or axes, take too many values to compile"
                )
            return executable, False

    def specialised(self, static: Recipe, idle_since: int) -> Executable | None:
        """The static model, if there is room for it or another has not been used since this stamp."""
        with self._lock:
            return self._get(self._static, static, MAX_STATIC_MODELS, idle_since)

    def _get(
        self, cache: dict[Hashable, Executable], recipe: Recipe, room: int, idle_since: int
    ) -> Executable | None:
        if (key := recipe.key) in self._failures:
            raise RuntimeError(self._failures[key])
        if key not in cache:
            if len(cache) >= room:
                oldest = min(cache, key=lambda each: cache[each].last_used)
                if cache[oldest].last_used >= idle_since:
                    return None
                del cache[oldest]
            try:
                cache[key] = Executable(translate(recipe, self._target.has_float32_range), self._target)
            except RuntimeError as error:
                if cache is self._dynamic and len(self._failures) < MAX_DYNAMIC_MODELS:
                    self._failures[key] = str(error)
                raise
            cache[key].last_used = next(self.clock)
        return cache[key]
