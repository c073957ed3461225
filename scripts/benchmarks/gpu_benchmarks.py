"""One benchmark stage of gpu_check: compiles its cases on all cores, then times them one at a time."""

import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks.gpu_cases import MODEL_DTYPES, Variant, variants
from benchmarks.gpu_results import Results, Row, speed_table
from benchmarks.gpu_settings import Settings
from benchmarks.gpu_stages import BENCHMARK_SECONDS
from benchmarks.isolation import CaseError, Worker

MEASURING = "benchmarks.gpu_measure"
CASE_SECONDS = 120
# The share of the stage's time that compiling ahead may take.
COMPILE_SHARE = 0.35


def compile_ahead(workers: list[Worker], cases: list[Variant], settings: Settings, seconds: float) -> None:
    """Fills Tercet's and Inductor's caches on disk. What fails here fails again when it is measured."""
    waiting, deadline = deque(cases), time.monotonic() + seconds

    def drain(worker: Worker) -> None:
        while (left := deadline - time.monotonic()) > 0:
            try:
                variant = waiting.popleft()
            except IndexError:
                return
            with suppress(CaseError):
                worker.call("compile_only", variant, settings, seconds=left)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(drain, workers))


def _describe(row: Row) -> str:
    if "error" in row:
        return f"FAILED {row['name']}: {row['error']}"
    times = [f"{key[:-3]} {value:.4g}" for key, value in row.items() if key.endswith("_ms") and value]
    sizes = [f"{key[:-6]} {value >> 20} MiB" for key, value in row.items() if key.endswith("_bytes")]
    return ", ".join([f"{row['name']}: {', '.join(times)} ms", *sizes]) + (
        f" ({row['note']})" if "note" in row else ""
    )


def main(settings: Settings, family: str) -> int:
    cases = [variant for variant in variants(family, settings.rehearsal) if settings.only in variant.name]
    workers, start = [Worker(MEASURING) for _ in range(settings.processes)], time.monotonic()
    compile_ahead(workers, cases, settings, COMPILE_SHARE * BENCHMARK_SECONDS[family])
    print(f"Compiled {len(cases)} cases in {time.monotonic() - start:.0f} s. Timing on {settings.label}")
    if not settings.rehearsal:
        # These tuned PyTorch's kernels on a crowded GPU, so a new process does the timing.
        for worker in workers:
            worker.stop()
    results, rows = Results(settings), []
    for variant in cases:
        row = {
            "group": "models" if family in MODEL_DTYPES else "kernels",
            "name": variant.name,
            "family": family,
        }
        try:
            row |= workers[0].call("measure", variant, settings, seconds=CASE_SECONDS)
        except CaseError as error:
            row["error"] = str(error)
        results.record(row)
        rows.append(row)
        print(_describe(row))
    workers[0].stop()
    failures = [row for row in rows if "error" in row]
    print(speed_table([row for row in rows if "error" not in row]), *map(_describe, failures), sep="\n")
    print(f"{len(rows) - len(failures)} of {len(rows)} cases passed on {settings.label}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Settings.decode(sys.argv[1]), sys.argv[2]))
