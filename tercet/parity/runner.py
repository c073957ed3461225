"""Runs cells: checks where the node ran, then what it gave."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tercet import dtypes, registry
from tercet.errors import OptionError
from tercet.explain import Explanation
from tercet.options import ProviderList, SessionOptions
from tercet.parity.case import Case
from tercet.parity.cases import CASES, OPERATORS
from tercet.parity.compare import difference
from tercet.parity.graphs import NODE_NAME, build
from tercet.parity.report import Cell, Report, Status
from tercet.session import InferenceSession
from tercet.tensor import Layout

LAYOUTS: tuple[Layout, ...] = ("NCHW", "NHWC")

ProviderEntry = str | tuple[str, Mapping[str, Any]]


class _Failure(Exception):
    """Ends a cell, with the cause."""


@dataclass(frozen=True)
class _Target:
    name: str
    options: Mapping[str, Any]
    label: str
    # It must run every node itself, in the layout that it is asked for.
    is_native: bool

    @staticmethod
    def of(entry: ProviderEntry) -> "_Target":
        """Raises if this machine cannot use the provider."""
        (provider,) = registry.resolve([entry], SessionOptions(strict=True))
        label = provider.name.removesuffix("ExecutionProvider").lower()
        label += " emulator" if provider.flag("emulate") else ""
        return _Target(provider.name, provider.options, label, provider.takes_layouts)

    def has_cell(self, case: Case) -> bool:
        return not (self.name == registry.CUDA and case.dtype == dtypes.STRING)


def _execute(case: Case, target: _Target, layout: Layout) -> tuple[list[np.ndarray], Explanation]:
    graph = build(case, layout)
    options = {**target.options, "layout": layout} if target.is_native else target.options
    session = InferenceSession(graph.model, providers=[(target.name, options)])
    feeds = {name: array.copy() for name, array in graph.feeds.items()}
    outputs = session.run(None, feeds)
    if difference(list(feeds.values()), list(graph.feeds.values()), exact=True):
        raise _Failure("the run changed its inputs")
    return graph.as_channels_first(outputs), session.explain()


def _on_cpu(case: Case) -> list[np.ndarray]:
    try:
        return _execute(case, _Target.of("cpu"), "NCHW")[0]
    except Exception as error:
        raise _Failure(f"the CPU provider gave nothing to compare with: {_describe(error)}") from error


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, _Failure) else f"{type(error).__name__}: {error}"


def _check_placement(case: Case, target: _Target, layout: Layout, rows: Explanation) -> None:
    for row in rows:
        if row.provider != target.name and (row.provider or row.name == NODE_NAME):
            raise _Failure(f"{row.op_type} fell back to {row.provider}: {row.reason}")
        if row.name == NODE_NAME and case.has_layout and row.layout != layout:
            raise _Failure(f"ran in {row.layout}, not in {layout}")
        if row.converts_input:
            raise _Failure(f"the input was converted to {row.layout} first")


def _check_values(case: Case, target: _Target, outputs: list[np.ndarray]) -> None:
    from_loops = difference(outputs, case.expected, case.exact)
    if target.name != registry.CPU and (from_cpu := difference(outputs, _on_cpu(case), case.exact)):
        hint = "" if from_loops else " (the plain loops agree with this cell)"
        raise _Failure(f"against the CPU provider, {from_cpu}{hint}")
    if from_loops:
        raise _Failure(f"against the plain loops, {from_loops}")


def _outcome(case: Case, target: _Target, layout: Layout) -> tuple[Status, str]:
    try:
        outputs, rows = _execute(case, target, layout)
        if target.is_native:
            _check_placement(case, target, layout, rows)
        _check_values(case, target, outputs)
    except Exception as error:
        # Whatever breaks in one cell, the rest of the matrix is still worth having.
        return "failed", _describe(error)
    (row,) = (row for row in rows if row.name == NODE_NAME)
    return ("passed", "") if row.provider == target.name else ("declined", row.reason)


def _cell(case: Case, target: _Target, layout: Layout) -> Cell:
    dtype = dtypes.name_of(case.dtype)
    return Cell(case.name, case.op_type, dtype, target.label, layout, *_outcome(case, target, layout))


def check(case: Case, provider: ProviderEntry, layout: Layout) -> Cell:
    """Runs one cell. `provider` is a name, or a name with options."""
    return _cell(case, _Target.of(provider), layout)


def _select(cases: Sequence[Case], operators: Sequence[str] | None) -> Sequence[Case]:
    if not operators:
        return cases
    if isinstance(operators, str):
        raise OptionError(f"operators must be a list, such as [{operators!r}]")
    known = {name.lower() for name in OPERATORS}
    if unknown := [name for name in operators if name.lower() not in known]:
        raise OptionError(f"the matrix has no operator {unknown[0]!r}; it has {', '.join(OPERATORS)}")
    return [case for case in cases if case.op_type.lower() in map(str.lower, operators)]


def _targets(providers: ProviderList | None, emulate: bool) -> list[_Target]:
    if isinstance(providers, str):
        raise OptionError(f"providers must be a list, such as [{providers!r}]")
    entries = providers or sorted(registry.get_available_providers())
    listed = dict((entry, {}) if isinstance(entry, str) else entry for entry in entries)
    if emulate:
        cuda = next((name for name in listed if name.lower().startswith("cuda")), "cuda")
        listed[cuda] = {**listed.get(cuda, {}), "emulate": True}
    return [_Target.of(entry) for entry in listed.items()]


def run(
    providers: ProviderList | None = None,
    operators: Sequence[str] | None = None,
    *,
    emulate: bool = False,
    cases: Sequence[Case] = CASES,
    progress: Callable[[int, int, Cell], None] | None = None,
) -> Report:
    """Runs the matrix, by default for every operator on every provider that works on this machine.

    `emulate` adds CUDA if it is not listed, and runs it on the PTX emulator. After each cell, `progress` gets
    how many are done, how many there are, and the cell. A provider that cannot be used raises ProviderError.
    """
    selected, targets = _select(cases, operators), _targets(providers, emulate)
    wanted = [(c, t, layout) for c in selected for t in targets if t.has_cell(c) for layout in LAYOUTS]
    cells = []
    for case, target, layout in wanted:
        cells.append(_cell(case, target, layout))
        if progress:
            progress(len(cells), len(wanted), cells[-1])
    return Report(cells)
