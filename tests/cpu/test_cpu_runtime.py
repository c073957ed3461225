"""Threads, other processors, and tensors too large for 32-bit offsets."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from benchmarks.kernel_cases import CASES
from support import LAYOUTS, cpu, model, normal, run, run_ort, session

from tercet.demo import demo_model

ONE_OF_EACH_SCHEDULE = [
    case
    for case in CASES
    if case.name.startswith(
        ("YOLO SPPF", "SegNet", "SincNet", "Efficient", "EdgeConv", "Message", "Stereo", "PWC")
    )
    or case.name in ("ResNet stem", "SSIM on RGB", "RoiAlign max", "KV cache, prefill")
]


@pytest.mark.parametrize("case", ONE_OF_EACH_SCHEDULE, ids=lambda case: case.name)
def test_large_inputs_match_the_peer_with_the_same_bits_on_any_number_of_threads(case):
    for layout in case.layouts:
        proto, feeds = case.model(layout, case.inputs())
        alone = run(proto, feeds, intra_op_num_threads=1)
        for ours, expected in zip(alone, run_ort(proto, feeds)):
            np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)
        for threads in (2, 5):
            for ours, expected in zip(run(proto, feeds, intra_op_num_threads=threads), alone):
                assert ours.tobytes() == expected.tobytes()


def test_workers_wake_after_sleeping():
    ready, feeds = session(demo_model(), intra_op_num_threads=3), {"image": normal(1, 3, 64, 64)}
    expected = ready.run(None, feeds)[0]
    for pause in (0.0002, 0.0004, 0.001, 0.02) * 5:
        time.sleep(pause)
        np.testing.assert_array_equal(ready.run(None, feeds)[0], expected)


def run_python(program, **environment):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | paths | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr


def test_a_forked_child_runs_with_workers_of_its_own():
    run_python(
        """
import os, threading, numpy as np, support
from tercet.demo import demo_model
ready, feeds = support.session(demo_model(), intra_op_num_threads=2), {"image": support.normal(1, 3, 64, 64)}
expected = ready.run(None, feeds)[0]
if not (child := os.fork()):
    os._exit(0 if np.array_equal(ready.run(None, feeds)[0], expected) and threading.active_count() == 2 else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    )


def test_a_processor_with_no_extensions_gets_the_same_answers():
    run_python(
        """
import numpy as np, support
from tercet.demo import demo_model
feeds = {"image": support.normal(1, 3, 64, 64)}
assert support.relative_error(support.run(demo_model(), feeds)[0], support.run_ort(demo_model(), feeds)[0]) < 1e-5
halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
widen = support.model("g (float16[N] x) => (float[N] y) { y = Cast<to=1>(x) }")
np.testing.assert_array_equal(support.run(widen, {"x": halves})[0], halves.astype(np.float32))
singles = np.arange(0, 1 << 32, 1 << 11).astype(np.uint32).view(np.float32)
narrow = support.model("g (float[N] x) => (float16[N] y) { y = Cast<to=10>(x) }")
np.testing.assert_array_equal(support.run(narrow, {"x": singles})[0], singles.astype(np.float16))
""",
        NUMBA_CPU_NAME="generic",
    )


# np.zeros takes no memory until it is written, and reading it maps one shared page.
SIDE = 46400
assert SIDE * SIDE > 2**31


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pooling_reaches_past_2_to_the_31_elements(layout):
    x = np.zeros((1, 2, SIDE, SIDE // 2) if layout == "NCHW" else (1, SIDE, SIDE // 2, 2), np.uint8)
    x.reshape(-1)[-1] = 7
    turn = "[0, 1, 2, 3]" if layout == "NCHW" else "[0, 3, 1, 2]"
    pool = f"MaxPool<kernel_shape=[2, 2], strides=[{SIDE - 2}, 2]>"
    proto = model(
        f"g (uint8[] x) => (uint8[] y, int64[] i) {{ t = Transpose<perm={turn}>(x) y, i = {pool}(t) }}"
    )
    y, indices = run(proto, {"x": x}, cpu(layout))
    assert (y[0, -1, -1, -1], y.sum(), indices[0, -1, -1, -1]) == (7, 7, x.size - 1)


def test_scatter_reaches_past_2_to_the_31_elements():
    proto = model(
        "g (uint8[A, B] x, int64[1, 2] i, uint8[1] u) => (uint8[A, B] y) { y = ScatterND(x, i, u) }"
    )
    (y,) = run(proto, {"x": np.zeros((SIDE, SIDE), np.uint8), "i": np.int64([[-1, -2]]), "u": np.uint8([9])})
    assert (y[-1, -2], np.count_nonzero(y)) == (9, 1)


def test_sampling_reaches_past_2_to_the_31_elements():
    x = np.zeros((1, 1, SIDE, SIDE), np.float16)
    x[0, 0, -4:, -4:] = 3
    proto = model(
        """g (float16[1, 1, H, W] x, float[1, 1, 1, 2] g, float16[1, 4] r) => (float16[] y, float16[] z) {
            y = GridSample<align_corners=1>(x, g)
            z = RoiAlign<spatial_scale=46400.0, sampling_ratio=1>(x, r, b)
        }""",
        b=np.int64([0]),
    )
    y, z = run(proto, {"x": x, "g": np.ones((1, 1, 1, 2), np.float32), "r": np.ones((1, 4), np.float16)})
    assert (y.item(), z.item()) == (3, 3)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_follows_indices_that_repeat_along_only_part_of_a_row(reduction):
    rng = np.random.default_rng(0)
    indices = np.repeat(rng.integers(-9, 9, (70, 1)), 70, axis=1)
    indices[np.arange(70), np.arange(70)] = rng.integers(-9, 9, 70)
    node = f'ScatterElements<reduction="{reduction}">(x, i, u)'
    proto = model(
        f"g (float[9, 70] x, int64[70, 70] i, float[70, 70] u) => (float[9, 70] y) {{ y = {node} }}"
    )
    feeds = {"x": normal(9, 70), "i": indices, "u": normal(70, 70)}
    np.testing.assert_array_equal(run(proto, feeds)[0], run_ort(proto, feeds)[0])
