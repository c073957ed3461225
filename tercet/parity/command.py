"""`tercet parity`: prints the matrix for this machine."""

import argparse
import json
import sys

from tercet.parity.report import Cell
from tercet.parity.runner import run

_CLEAR_LINE = "\r\033[K"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--providers", nargs="+", metavar="NAME", help="cpu, cuda or openvino (default: all that work here)"
    )
    parser.add_argument("--emulate", action="store_true", help="check CUDA on the PTX emulator")
    parser.add_argument("--operators", nargs="+", metavar="NAME", help="only these, such as MaxPool")
    parser.add_argument("--verbose", action="store_true", help="list every cell, and not only the failures")
    parser.add_argument("--json", action="store_true", help="print every cell as JSON")


def _names(words: list[str] | None) -> list[str]:
    """Names may be separated by commas as well as by spaces."""
    return [name for word in words or () for name in word.split(",") if name]


def _show_progress(done: int, total: int, cell: Cell) -> None:
    status = f"{done}/{total} cells, at {cell.op_type}" if done < total else ""
    print(_CLEAR_LINE + status, end="", file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    """1 if any cell failed. A provider or an operator that cannot be used raises tercet.Error."""
    progress = _show_progress if sys.stderr.isatty() else None
    providers, operators = _names(arguments.providers), _names(arguments.operators)
    report = run(providers, operators, emulate=arguments.emulate, progress=progress)
    print(json.dumps(report.as_dict(), indent=1) if arguments.json else report.text(arguments.verbose))
    return 0 if report.ok else 1
