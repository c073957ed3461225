"""Divergence, barriers and warp collectives."""

import numpy as np
import pytest
from emulator_harness import per_thread, run, snippet

from gpu_ep.emulator import BarrierDivergenceError, RunawayError, TrapError

LANES = np.arange(32)


def test_threads_leave_a_loop_at_different_times_and_meet_again():
    body = """
        mov.u32 %r1, 0; bra test;
        done: activemask.b32 %r2; popc.b32 %r2, %r2; add.u32 %r0, %r0, %r2; bra out;
        again: add.u32 %r1, %r1, 1; add.u32 %r0, %r0, %r1;
        test: setp.lt.u32 %p0, %r1, %t; @%p0 bra again; bra done;
        out:"""
    np.testing.assert_array_equal(per_thread(body), LANES * (LANES + 1) // 2 + 32)


def test_indexed_branch():
    body = """
        rem.u32 %r1, %t, 3; table: .branchtargets zero, one, two; brx.idx %r1, table;
        two: add.u32 %r0, %r0, 10; one: add.u32 %r0, %r0, 1; zero:"""
    np.testing.assert_array_equal(per_thread(body), np.array([0, 1, 11])[LANES % 3])


def test_barrier_waits_for_a_block_placed_after_it():
    body = """
        .shared .align 4 .b8 s[4];
        setp.eq.u32 %p0, %t, 40; @%p0 bra produce;
        wait: bar.sync 0; ld.shared.u32 %r0, [s]; bra out;
        produce: st.shared.u32 [s], %i; bra wait;
        out:"""
    np.testing.assert_array_equal(per_thread(body, 128, block=64), [40] * 64 + [104] * 64)


def test_blocks_may_pass_different_numbers_of_barriers():
    body = "again: barrier.sync 0; add.u32 %r0, %r0, 1; setp.le.u32 %p0, %r0, %b; @%p0 bra again;"
    np.testing.assert_array_equal(per_thread(body, 12, block=4), np.repeat([1, 2, 3], 4))


@pytest.mark.parametrize(
    "body",
    [
        "@%p0 bar.sync 0;",
        "@%p0 ret; bar.sync 0;",
        "@%p0 bar.sync 0; @!%p0 bar.sync 0;",
        "@%p0 bar.warp.sync -1; bar.sync 0;",
        "vote.sync.any.pred %p1, %p0, 0xFFFF;",
    ],
)
def test_divergent_barriers_are_reported(body):
    with pytest.raises(BarrierDivergenceError):
        per_thread(f"setp.lt.u32 %p0, %t, 5; {body}")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.down.b32 %r0, %t, 3, 31, -1;", np.where(LANES < 29, LANES + 3, LANES)),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", np.where(LANES >= 3, LANES - 3, LANES)),
        ("shfl.sync.up.b32 %r1|%p1, %t, 3, 0, -1; selp.u32 %r0, 1, 0, %p1;", LANES >= 3),
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.idx.b32 %r0, %t, 2, 0x181F, -1;", LANES // 8 * 8 + 2),
        ("vote.sync.ballot.b32 %r0, !%p0, -1;", 0xFFFFFFE0),
        ("vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 2, %p1;", 2),
        ("@%p0 vote.sync.all.pred %p1, %p0, 31; @%p0 selp.u32 %r0, 1, 2, %p1;", LANES < 5),
        ("@%p0 activemask.b32 %r0;", np.where(LANES < 5, 31, 0)),
        ("shr.u32 %r1, %t, 2; match.any.sync.b32 %r0, %r1, -1;", 15 << LANES // 4 * 4),
        ("redux.sync.add.u32 %r0, %t, -1;", LANES.sum()),
        ("selp.b32 %r1, 31, -32, %p0; redux.sync.min.u32 %r0, %t, %r1;", np.where(LANES < 5, 0, 5)),
        ("mov.u32 %r0, %lanemask_lt;", (1 << LANES) - 1),
    ],
)
def test_warp_collectives(body, expected):
    actual = per_thread(f"setp.lt.u32 %p0, %t, 5; {body}", 64, block=32)
    np.testing.assert_array_equal(actual, np.tile(np.broadcast_to(expected, 32), 2))


def test_collectives_do_not_wait_for_finished_or_absent_lanes():
    body = "setp.ge.u32 %p0, %t, 35; @%p0 ret; redux.sync.add.u32 %r0, 1, -1;"
    np.testing.assert_array_equal(per_thread(body, 40), [32] * 32 + [3] * 3 + [0] * 5)


def test_collective_in_a_loop_waits_for_lanes_on_a_longer_path():
    body = """
        mov.u32 %r1, 0; setp.lt.u32 %p0, %t, 5;
        again: redux.sync.add.u32 %r2, 1, -1; add.u32 %r0, %r0, %r2;
        add.u32 %r1, %r1, 1; setp.eq.u32 %p1, %r1, 3; @%p1 bra out;
        @%p0 bra again; add.u32 %r3, %r3, 1; bra again;
        out:"""
    np.testing.assert_array_equal(per_thread(body), 96)


def test_trap_names_the_kernel_line_block_and_thread():
    with pytest.raises(
        TrapError, match=r"snippet, line 7 `@%p0 trap`, block \(2, 0, 0\), thread \(6, 0, 0\)"
    ):
        run(snippet("setp.eq.u32 %p0, %i, 70;\n@%p0 trap;", 0), 4, 32)


def test_endless_loop_is_stopped():
    with pytest.raises(RunawayError):
        run(snippet("forever: bra forever;", 0), 1, 32, max_steps=1000)
