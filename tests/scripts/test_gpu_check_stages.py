"""Nothing that goes wrong in one stage or case of gpu_check stops the rest."""

import fcntl
import os
import subprocess
import sys

import pytest
from benchmarks import gpu_stages
from benchmarks.gpu_settings import ROOT, Settings
from benchmarks.gpu_stages import STAGES, Step, run_steps, steps_of
from benchmarks.isolation import CaseError, Worker


def python(stage, code, seconds=60):
    return Step(stage, [sys.executable, "-u", "-c", code], seconds)


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-S", ROOT / "scripts" / "gpu_check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_later_stages_run_after_a_failure_a_crash_a_hang_and_a_missing_tool(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_stages, "GRACE_SECONDS", 0.1)
    steps = [
        python("fails", "raise SystemExit(3)"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)", 0.5),
        Step("absent", [str(tmp_path / "tool")], 60),
        python("passes", "print('done')"),
    ]
    statuses = [outcome.status for outcome in run_steps(steps, tmp_path, dict(os.environ))]
    assert statuses[:3] == ["failed (exit code 3)", "crashed (signal 9)", "timed out"]
    assert statuses[3].startswith("could not start")
    assert statuses[4:] == ["passed"]
    assert (tmp_path / "passes.log").read_text() == "done\n"


def test_a_stage_leaves_no_process_behind(tmp_path):
    lock, late = tmp_path / "lock", tmp_path / "late"
    code = f"""import fcntl, os, time
held = open({str(lock)!r}, "w")
fcntl.flock(held, fcntl.LOCK_EX)
if not os.fork():
    time.sleep(20)
    open({str(late)!r}, "w")"""
    run_steps([python("forks", code)], tmp_path, dict(os.environ))
    with lock.open() as file:
        # Waits until the child has gone, one way or the other.
        fcntl.flock(file, fcntl.LOCK_EX)
    assert not late.exists()


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_ends_within_ten_minutes(stage):
    steps = steps_of(stage, Settings("NVIDIA H100"))
    assert 0 < sum(step.seconds + gpu_stages.GRACE_SECONDS for step in steps) < 600


@pytest.mark.parametrize(
    ("code", "seconds", "message", "is_replaced"),
    [
        ("import os; os._exit(7)", 60, "crashed with exit code 7", True),
        ("import time; time.sleep(600)", 0.2, "timed out after 0.2 s", True),
        ("1 / 0", 60, "ZeroDivisionError", True),
        ("from benchmarks.isolation import CaseError; raise CaseError('wrong')", 60, "^wrong$", False),
    ],
    ids=["crash", "hang", "error", "mismatch"],
)
def test_a_worker_takes_the_next_case_after_one_goes_wrong(code, seconds, message, is_replaced):
    worker, process_id = Worker("builtins"), "__import__('os').getpid()"
    try:
        first = worker.call("eval", process_id, seconds=60)
        with pytest.raises(CaseError, match=message):
            worker.call("exec", code, seconds=seconds)
        assert (worker.call("eval", process_id, seconds=60) != first) == is_replaced
    finally:
        worker.stop()


def test_without_a_gpu_it_says_so_and_fails_even_on_a_bare_python(tmp_path):
    finished = gpu_check("--copy-to", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 1
    assert "No NVIDIA GPU was found" in finished.stderr
    assert not list(tmp_path.iterdir())


def test_a_misspelt_stage_is_an_error():
    finished = gpu_check("--rehearse", "test")
    assert finished.returncode == 2
    assert "there is no stage 'test'" in finished.stderr
