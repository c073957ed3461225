"""What gpu_check and gpu_counts run is complete, and what they promise or estimate is true."""

import ast
import importlib.util

import pytest
from benchmarks import sanitizer_workload
from benchmarks.gpu_cases import KernelVariant, has_unique_indices, variants
from benchmarks.gpu_settings import ROOT
from benchmarks.kernel_cases import CASES, Case, window
from benchmarks.sampled_launches import sampling
from support import cuda, session

from gpu_ep.devices.emulated import recording

FAMILIES = ("pooling", "scatter", "sampling")
needs_emulator = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")


def test_hardware_times_every_case_and_a_rehearsal_every_operator():
    timed, rehearsed = ([v for f in FAMILIES for v in variants(f, rehearsal)] for rehearsal in (False, True))
    assert len({variant.name for variant in timed}) == len(timed)
    assert {(v.case_name, v.layout) for v in timed} == {(c.name, way) for c in CASES for way in c.layouts}
    assert {variant.case.op_type for variant in rehearsed} == {case.op_type for case in CASES}


@pytest.mark.parametrize(
    ("name", "is_unique"),
    [
        ("Top-p unsort", True),
        ("Expert outputs", True),
        ("SegNet decoder", True),
        ("Stereo splatting", False),
        ("Message rows, skewed", False),
    ],
)
def test_unique_indices_are_assumed_only_where_they_are(name, is_unique):
    variant = KernelVariant(name, "NCHW", "float32", "tiny")
    assert has_unique_indices(variant.case, variant.inputs()) == is_unique


def kernel_families():
    """A factory is a public function of the kernels package that defines `kernel`."""
    return {
        f"{file.stem}_{function.name}"
        for file in (ROOT / "gpu_ep" / "kernels").glob("*.py")
        for function in ast.parse(file.read_text()).body
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("_")
        if any(isinstance(inner, ast.FunctionDef) and inner.name == "kernel" for inner in function.body)
    }


@needs_emulator
def test_the_sanitizer_sees_every_kernel_family():
    launched = {
        kernel
        for work in sanitizer_workload.WORKLOAD
        for layout in work.case.layouts
        for kernel in sanitizer_workload.launch(work, layout, emulate=True)
    }
    assert launched == kernel_families()


@needs_emulator
def test_counts_from_sampled_blocks_are_close_to_those_from_all():
    case = Case("two passes", "MaxPool", (16, 64, 19, 19), window(2, 13, 1, 6))
    model, feeds = case.model("NHWC", case.inputs())
    pool = session(model, cuda("NHWC", emulate=True))
    with recording() as whole:
        pool.run(None, feeds)
    with recording() as sampled, sampling(16):
        pool.run(None, feeds)
    assert len(whole) > 1
    assert all(launch.grid[0] > 16 for launch in whole)
    for estimate, exact in zip(sampled, whole, strict=True):
        assert estimate.stats.thread_instructions == pytest.approx(exact.stats.thread_instructions, rel=0.15)
        assert estimate.stats.sector_use == pytest.approx(exact.stats.sector_use, abs=0.03)
