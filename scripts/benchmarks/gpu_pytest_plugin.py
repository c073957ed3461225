"""A faulting kernel breaks CUDA for the rest of its process. This has pytest-xdist replace that process."""

import os
import sys

import pytest


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    on_hardware = os.environ.get("TERCET_TEST_GPU") == "1" and "cupy" in sys.modules
    if report.failed and on_hardware and "PYTEST_XDIST_WORKER" in os.environ:
        runtime = sys.modules["cupy"].cuda.runtime
        try:
            runtime.deviceSynchronize()
        except runtime.CUDARuntimeError:
            os._exit(1)
