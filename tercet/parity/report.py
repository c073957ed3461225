"""The result of a run, and how it prints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tercet.explain import table
from tercet.tensor import Layout

# declined: a provider that need not take every node left this one to the CPU, which got it right.
Status = Literal["passed", "declined", "failed"]


@dataclass(frozen=True)
class Cell:
    """One case on one provider in one layout."""

    case: str
    op_type: str
    dtype: str
    # As its column is headed: "cpu", "cuda", "cuda emulator" or "openvino".
    provider: str
    layout: Layout
    status: Status
    cause: str = ""

    @property
    def column(self) -> str:
        return f"{self.provider} {self.layout}"


def _tally(cells: Sequence[Cell]) -> str | None:
    if not cells:
        return None
    counts = Counter(cell.status for cell in cells)
    notes = [f"{counts['declined']} declined"] * bool(counts["declined"])
    notes += [f"{counts['failed']} FAILED"] * bool(counts["failed"])
    return ", ".join([f"{counts['passed']}/{len(cells)}", *notes])


@dataclass(frozen=True)
class Report:
    """Prints as the matrix, with each failure and its cause below."""

    cells: Sequence[Cell]

    @property
    def failures(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failures

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "cells": [asdict(cell) for cell in self.cells]}

    def text(self, verbose: bool = False) -> str:
        """With `verbose`, every cell is listed, and not only the failures."""
        listed = [
            f"{cell.status:8} {cell.column}  {cell.case}" + (f"\n{'':9}{cell.cause}" if cell.cause else "")
            for cell in (self.cells if verbose else self.failures)
        ]
        counts = Counter(cell.status for cell in self.cells)
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "declined", "failed"))
        sections = [self._matrix(), "\n".join(listed), f"{len(self.cells)} cells: {totals}"]
        return "\n\n".join(filter(None, sections))

    def _matrix(self) -> str:
        """An operator's types share a row where they read the same in every column."""
        columns = list(dict.fromkeys(cell.column for cell in self.cells))
        by_type: dict[tuple[str, str], list[Cell]] = {}
        for cell in self.cells:
            by_type.setdefault((cell.op_type, cell.dtype), []).append(cell)
        groups: dict[tuple, list[Cell]] = {}
        for (op_type, _), cells in by_type.items():
            groups.setdefault((op_type, frozenset((c.column, c.status) for c in cells)), []).extend(cells)
        rows: list[list[str | None]] = [["operator", *columns, "dtypes"]]
        for (op_type, _), cells in groups.items():
            tallies = (_tally([cell for cell in cells if cell.column == column]) for column in columns)
            rows.append([op_type, *tallies, " ".join(dict.fromkeys(cell.dtype for cell in cells))])
        return table(rows)

    def __repr__(self) -> str:
        return self.text()
