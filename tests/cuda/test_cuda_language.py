"""The kernel language: types stay narrow, and operators and intrinsics mean what they say."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_audit import check_kernel
from hypothesis import given
from hypothesis import strategies as st
from support import ON_HARDWARE, normal

from gpu_ep import compiler
from gpu_ep.devices.discovery import open_device
from gpu_ep.kernels.intrinsics import (
    barrier,
    cast,
    device_function,
    full,
    load,
    shared,
    shuffle,
    shuffle_xor,
    store,
    thread_index,
    with_lane,
)
from gpu_ep.memory import CudaMemory
from gpu_ep.plan import PlacedPlan, ScheduledProgram
from gpu_ep.residence import Residence
from gpu_ep.schedules.context import Context
from gpu_ep.steps import WARP, Divisor, Kernel, Launch
from tercet.plan.bind import Program
from tercet.tensor import Tensor


@pytest.fixture
def run_warp(monkeypatch, tmp_path):
    """Runs `kernel(x, y, *arguments)` on one warp. Gives y, which is like x, and the compiled kernel."""
    # The cache knows the source of the product's kernels, and not of these.
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path))

    def run(kernel, array, *arguments):
        monkeypatch.setitem(
            sys.modules, "gpu_ep.kernels.test", SimpleNamespace(**{kernel.__name__: lambda: kernel})
        )
        x, y = Tensor.constant(array), Tensor.empty(array.shape, array.dtype)
        launch = Launch(Kernel.of("test", kernel.__name__), (1,), (WARP,), (x, y, *arguments))
        monkeypatch.setattr("gpu_ep.plan.schedule", lambda step, context: [step])
        residence = Residence(CudaMemory(open_device(0, emulate=not ON_HARDWARE)))
        program = ScheduledProgram(Program([launch], [], [y]), Context(1), residence.device)
        offsets, size = program.place()
        placed = PlacedPlan(program, residence, offsets, residence.arena(size))
        placed.launch()
        return placed.results()[0], compiler.compile_launch(launch)

    return run


@pytest.mark.parametrize("bits", [32, 64])
@given(data=st.data())
def test_a_divisor_is_exact_for_every_index(bits, data):
    n, divisor = (data.draw(st.integers(low, (1 << bits - 1) - 1)) for low in (0, 1))
    multiplier, shift = Divisor(divisor).magic(bits)
    total = (n * multiplier >> bits) + n
    assert max(multiplier, total) < 1 << bits and total >> shift == n // divisor


@device_function
def halved(value):
    return 0.5 * value


def loops(x, y, count, seven):
    i, total, steps = thread_index(), 0.0, 0
    for k in range(i, count, 3):
        total += halved(x[k]) + k % seven
        steps += 1
    y[i] = total / (steps + 1) + math.floor(-i / 2)


def test_python_numbers_take_the_type_of_what_they_meet(run_warp):
    x = normal(WARP)
    y, kernel = run_warp(loops, x, 30, Divisor(7))
    terms = [[x[k] / 2 + k % 7 for k in range(i, 30, 3)] for i in range(WARP)]
    np.testing.assert_allclose(y, [sum(t) / (len(t) + 1) + -i // 2 for i, t in enumerate(terms)], atol=2e-6)
    check_kernel(kernel, WARP)
    assert "setp.lt.s64" not in kernel.ptx and "mul.lo.s64" not in kernel.ptx


def reverse(x, y):
    i = thread_index()
    pack, result = load(x, 8 * i, 8), full(0, "int64", 8)
    for lane in range(8):
        result = with_lane(result, lane, pack[7 - lane])
    store(y, 8 * i, result)


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "int32", "float64"])
def test_lanes_of_a_pack_stay_in_registers(run_warp, dtype):
    x = (normal(WARP, 8) * 30).astype(np.int8).astype(dtype)
    y, kernel = run_warp(reverse, x)
    np.testing.assert_array_equal(y, x[:, ::-1])
    check_kernel(kernel, WARP, allow_f64=dtype == "float64")


def exchange(x, y):
    i, copies = thread_index(), shared("float64", WARP)
    copies[i] = shuffle_xor(x[i], 1)
    barrier()
    y[i] = copies[WARP - 1 - i] - shuffle(x[i], 5)


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_threads_exchange_values_through_shuffles_and_shared_memory(run_warp, dtype):
    x = (normal(WARP) * 20).astype(dtype)
    np.testing.assert_array_equal(run_warp(exchange, x)[0], x[np.arange(WARP) ^ 1][::-1] - x[5])


def widens(x, y):
    y[thread_index()] = x[thread_index()] * cast(0.1, "float64")


def divides(x, y, count):
    for k in range(thread_index() + 1, count, WARP):
        y[k - 1] = count // k


@pytest.mark.parametrize(
    ("kernel", "arguments", "fault"), [(widens, (), "float64"), (divides, (33,), "in a loop")]
)
def test_the_audit_catches_planted_faults(run_warp, kernel, arguments, fault):
    with pytest.raises(AssertionError, match=fault):
        check_kernel(run_warp(kernel, normal(WARP), *arguments)[1], WARP)


def test_the_linker_reports_local_memory():
    ptx = """.version 8.0 .target sm_80 .address_size 64
    .visible .entry k(.param .u64 p) {
        .local .align 4 .b8 table[400]; .reg .b64 a, b, c; .reg .b32 v;
        ld.param.u64 a, [p]; ld.global.u64 b, [a]; mov.u64 c, table; add.u64 b, b, c;
        st.local.u32 [b], 7; ld.local.u32 v, [table+8]; st.global.u32 [a], v; ret;
    }"""
    assert compiler.CompiledKernel(Kernel.of("test", "k"), ptx).link(90).local_bytes == 400
