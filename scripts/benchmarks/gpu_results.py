"""docs/gpu-results.json, and how its figures compare with the targets."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_settings import RESULTS, Settings

Row = dict[str, Any]


class Results:
    """Measured cases, added to those of the same commit and GPU. A rehearsal's stay in memory."""

    def __init__(self, settings: Settings, path: Path = RESULTS) -> None:
        copies = [Path(settings.copy_to, path.name)] if settings.copy_to else []
        self._paths = [] if settings.rehearsal else [path, *copies]
        self._origin = {"gpu": settings.gpu, "commit": settings.commit}
        earlier = _read(path) if self._paths else {}
        if not self._origin.items() <= earlier.items():
            earlier = {}
        self._rows = {row["name"]: row for row in earlier.get("cases", []) + earlier.get("failures", [])}

    @property
    def cases(self) -> list[Row]:
        return [row for row in self._rows.values() if "error" not in row]

    @property
    def failures(self) -> list[Row]:
        return [row for row in self._rows.values() if "error" in row]

    def record(self, row: Row) -> None:
        """Replaces any row of that name, and saves at once, so that a time-out loses nothing."""
        self._rows[row["name"]] = row
        text = json.dumps({**self._origin, "cases": self.cases, "failures": self.failures}, indent=1)
        for path in self._paths:
            partial = path.with_suffix(".partial")
            partial.write_text(text + "\n")
            os.replace(partial, path)


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, ValueError):
        return {}


class Comparison(NamedTuple):
    title: str
    selects: Callable[[Row], bool]
    # The ratio is this figure over Tercet's.
    field: str
    target: float | None = None
    ours: str = "tercet_ms"


def _having(**fields: str) -> Callable[[Row], bool]:
    return lambda row: fields.items() <= row.items()


_COMPARISONS = [
    Comparison("kernels over eager", _having(group="kernels"), "eager_ms", 2),
    Comparison("kernels over torch.compile", _having(group="kernels"), "compiled_ms", 1),
    Comparison("large pooling, share of copy", _having(family="pooling", size="large"), "copy_ms", 0.85),
    *(
        Comparison(f"{family} over {peer}", _having(family=family), field)
        for family in ("pooling", "scatter", "sampling")
        for peer, field in (("eager", "eager_ms"), ("torch.compile", "compiled_ms"))
    ),
    *(
        Comparison(f"{dtype} models{title}", _having(group="models", dtype=dtype), *rest)
        for dtype in ("float32", "float16")
        for title, *rest in (
            (" over eager", "eager_ms", 2),
            (" over torch.compile", "compiled_ms", 1),
            (", eager's memory", "eager_bytes", 1, "tercet_bytes"),
        )
    ),
    Comparison("scatter over assume_unique_indices", _having(family="scatter"), "unique_ms"),
    Comparison("scatter over deterministic", _having(family="scatter"), "deterministic_ms"),
]


def speed_table(cases: list[Row]) -> str:
    lines = [f"{'Speed':36}{'cases':>6}{'geomean':>9}{'worst':>7}  target"]
    for title, selects, field, target, ours in _COMPARISONS:
        ratios = [row[field] / row[ours] for row in cases if selects(row) and row.get(field)]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            verdict = f"  {target:g} {'met' if mean >= target else 'missed'}" if target else ""
            lines.append(f"{title:36}{len(ratios):6}{mean:9.2f}{min(ratios):7.2f}{verdict}")
    return "\n".join(lines)
