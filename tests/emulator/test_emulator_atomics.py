"""Atomics must give the result of some serial order, however many threads contend."""

import ml_dtypes
import numpy as np
import pytest
from emulator_harness import run, snippet


def atomically(opcode, data, indices, operands):
    """Returns what each thread found."""
    size, found = data.itemsize, np.zeros_like(operands)
    value = {2: "%h1", 4: "%r1", 8: "%d1"}[size]
    body = f"""
        mad.wide.u32 %d2, %i, 4, %a1; ld.global.u32 %r2, [%d2]; mad.wide.u32 %d3, %r2, {size}, %a0;
        mad.wide.u32 %d2, %i, {size}, %a2; ld.global.b{8 * size} {value}, [%d2];
        atom.global.{opcode} {value}, [%d3], {value};
        mad.wide.u32 %d2, %i, {size}, %a3; st.global.b{8 * size} [%d2], {value};"""
    run(snippet(body, 4), 1, len(indices), data, np.uint32(indices), operands, found)
    return found


@pytest.mark.parametrize(
    ("opcode", "dtype", "update"),
    [
        ("add.u32", np.uint32, np.add),
        ("add.u64", np.uint64, np.add),
        ("add.f32", np.float32, np.add),
        ("add.f64", np.float64, np.add),
        ("add.noftz.f16", np.float16, np.add),
        ("add.noftz.bf16", ml_dtypes.bfloat16, np.add),
        ("min.s32", np.int32, min),
        ("max.s64", np.int64, max),
        ("xor.b32", np.uint32, np.bitwise_xor),
        ("exch.b32", np.uint32, lambda old, new: new),
        ("inc.u32", np.uint32, lambda old, limit: 0 if old >= limit else old + 1),
        ("dec.u32", np.uint32, lambda old, limit: limit if old == 0 or old > limit else old - 1),
    ],
)
def test_duplicates_are_applied_one_after_another(opcode, dtype, update):
    rng = np.random.default_rng(0)
    indices = np.minimum(rng.geometric(0.2, 500) - 1, 31)  # both long and short queues
    data, operands = (rng.uniform(0, 20, count).astype(dtype) for count in (32, 500))
    expected, expected_found = data.copy(), np.zeros_like(operands)
    for thread, index in enumerate(indices):
        expected_found[thread] = expected[index]
        expected[index] = update(expected[index], operands[thread])
    np.testing.assert_array_equal(atomically(opcode, data, indices, operands), expected_found)
    np.testing.assert_array_equal(data, expected)


def test_paired_add_keeps_the_halves_apart():
    data = np.zeros(4, np.float16)
    operands = np.tile(np.float16([1, -2]), 100).view(np.uint32)
    atomically("add.noftz.f16x2", data.view(np.uint32), [0] * 97 + [1] * 3, operands)
    assert data.tolist() == [97, -194, 3, -6]


@pytest.mark.parametrize("threads", [2, 100])
def test_float32_add_flushes_subnormals_in_global_memory(threads):
    data = np.float32([1.5e-38])
    atomically("add.f32", data, [0] * threads, np.float32([-1.4e-38] + [1e-39] * (threads - 1)))
    assert data[0] == 0


def test_float32_add_keeps_subnormals_in_shared_memory():
    out = np.zeros(1, np.uint32)
    body = (
        "st.shared.u32 [s], 1; red.shared.add.f32 [s], 0f00000002; ld.shared.u32 %r0, [s]; st.u32 [%a0], %r0;"
    )
    run(snippet(body, declarations=".shared .align 4 .b8 s[4];"), 1, 1, out)
    assert out[0] == 3


@pytest.mark.parametrize(("width", "register"), [(16, "%h"), (32, "%r"), (64, "%d")])
def test_compare_and_swap_loop_loses_no_update(width, register):
    body = f"""
        rem.u32 %r8, %i, 3; mad.wide.u32 %d8, %r8, {width // 8}, %a0;
        ld.volatile.global.b{width} R0, [%d8];
        retry: add.u{width} R1, R0, 1;
        atom.global.cas.b{width} R2, [%d8], R0, R1;
        setp.ne.b{width} %p0, R2, R0; mov.b{width} R0, R2;
        @%p0 bra retry;""".replace("R", register)
    counts = np.zeros(3, f"u{width // 8}")
    run(snippet(body), 3, 200, counts)
    assert counts.tolist() == [200, 200, 200]
