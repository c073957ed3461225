"""The stages of gpu_check: commands with time limits, none of which can stop the others."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, NamedTuple

from benchmarks.gpu_settings import ROOT, Settings

SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck")
BENCHMARK_SECONDS = {"pooling": 540, "scatter": 300, "sampling": 300, "models": 540, "models16": 540}
STAGES = ("environment", "tests", "sanitizer", *BENCHMARK_SECONDS)
TEST_SECONDS = 240
# After an interrupt, pytest needs a moment to list what failed.
GRACE_SECONDS = 10
SHOWN_LINES, SHOWN_COLUMNS = 25, 160


class Step(NamedTuple):
    stage: str
    command: list[str]
    seconds: float
    # Tells apart the steps of one stage.
    part: str = ""


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float


def steps_of(stage: str, settings: Settings) -> list[Step]:
    def module(name: str, *arguments: str) -> list[str]:
        return [sys.executable, "-m", f"benchmarks.{name}", settings.encode(), *arguments]

    if stage == "environment":
        return [Step(stage, module("gpu_environment"), 120)]
    if stage == "tests":
        return [Step(stage, _pytest(settings), 540)]
    if stage == "models16" and settings.rehearsal:
        # The rehearsal of `models` has both types, which saves starting PyTorch again.
        return []
    if stage in BENCHMARK_SECONDS:
        return [Step(stage, module("gpu_benchmarks", stage), BENCHMARK_SECONDS[stage])]
    workload = module("sanitizer_workload")
    # Libraries probe the driver with calls that are meant to fail.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    tools = () if settings.rehearsal else SANITIZER_TOOLS
    # The first run fills the kernel cache, so that nothing is compiled under the sanitizer.
    plain = Step(stage, workload, 210, "workload alone")
    return [plain, *(Step(stage, [*sanitizer, tool, *workload], 110, tool) for tool in tools)]


def _pytest(settings: Settings) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", "-p", "no:cacheprovider"]
    command += ["--ignore=tests/openvino", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        command += ["-p", "xdist", "-n", str(settings.processes), "--max-worker-restart=100"]
        command += ["-p", "benchmarks.gpu_pytest_plugin"]
    if importlib.util.find_spec("pytest_timeout"):
        # A signal would not get through to a thread that waits for a hung kernel.
        command += ["-p", "timeout", f"--timeout={TEST_SECONDS}", "--timeout-method=thread"]
    return [*command, "tests/cuda/test_cuda_device.py" if settings.rehearsal else "tests"]


def environment_for(settings: Settings) -> dict[str, str]:
    paths = [str(ROOT), str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TERCET_TEST_GPU": "0" if settings.rehearsal else "1",
        "OPENVINO_TELEMETRY_OPTOUT": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        # There is already a process for each core.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def run_steps(steps: list[Step], logs: Path, environment: dict[str, str]) -> list[Outcome]:
    """Writes each stage's output to a log of its own, and prints the end of each step's."""
    logs.mkdir(parents=True, exist_ok=True)
    for step in steps:
        (logs / f"{step.stage}.log").write_bytes(b"")
    outcomes = []
    for step in steps:
        name, path = f"{step.stage} {step.part}".strip(), logs / f"{step.stage}.log"
        print(f"== {name} (at most {step.seconds:g} s; {path})", flush=True)
        start, offset = time.monotonic(), path.stat().st_size
        with path.open("ab") as log:
            status = _run(step, log, environment)
        outcomes.append(Outcome(name, status, time.monotonic() - start))
        for line in path.read_bytes()[offset:].decode(errors="replace").splitlines()[-SHOWN_LINES:]:
            print(f"   {line[:SHOWN_COLUMNS]}")
    return outcomes


def _run(step: Step, log: IO[bytes], environment: dict[str, str]) -> str:
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    except OSError as error:
        return f"could not start {step.command[0]}: {error.strerror}"
    try:
        code = process.wait(step.seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "timed out"
    finally:
        # A worker left behind would share the GPU with the next stage.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if code < 0:
        return f"crashed (signal {-code})"
    return f"failed (exit code {code})" if code else "passed"
