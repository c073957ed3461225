"""Options of a session and of a call, under ONNX Runtime's names."""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tercet.errors import OptionError

ProviderList = Sequence[str | tuple[str, Mapping[str, Any]]]

MAX_THREADS = 256


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(kw_only=True, slots=True)
class SessionOptions:
    providers: ProviderList | None = None
    # Falling back to a provider that is not listed is an error.
    strict: bool = False
    # 0 means one for each core that this process may use.
    intra_op_num_threads: int = 0
    # The same bits on every run, on CUDA too. The CPU provider always gives that.
    use_deterministic_compute: bool = False
    # ORT_DISABLE_ALL turns kernel fusion off. The other levels are alike.
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL

    # Accepted for ONNX Runtime programs, and without effect.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = 0
    use_per_session_threads: bool = True
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _config_entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config_entries:
            raise OptionError(f"no session config entry {key!r} has been added")
        return self._config_entries[key]

    @property
    def threads(self) -> int:
        wanted = self.intra_op_num_threads
        if not isinstance(wanted, int | np.integer) or not 0 <= wanted <= MAX_THREADS:
            raise OptionError(f"intra_op_num_threads is {wanted!r}; it can be 0 (automatic) to {MAX_THREADS}")
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return int(wanted) or min(usable or 1, MAX_THREADS)


@dataclass(kw_only=True, slots=True)
class RunOptions:
    """Accepted for ONNX Runtime programs, and without effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
