"""The host's side: memory, parsing and the checks on a launch."""

import numpy as np
import pytest
from emulator_harness import run, snippet

from gpu_ep.emulator import (
    LaunchError,
    Memory,
    OutOfBoundsError,
    ParseError,
    UninitialisedError,
    UnknownInstructionError,
    launch,
    parse,
)


def test_addresses_are_aligned_wide_and_never_reused():
    memory = Memory()
    first = memory.allocate(3)
    memory.free(first)
    second = memory.allocate(3)
    assert first % 256 == second % 256 == 0
    assert 2**32 < first < second
    with pytest.raises(OutOfBoundsError):
        memory.free(first)
    with pytest.raises(OutOfBoundsError):
        memory.fill(second, 0, 4)


def test_bytes_are_readable_from_a_write_until_invalidated():
    memory = Memory()
    address = memory.allocate(8)
    memory.fill(address, 7, 6)
    assert memory.read(address, 6).tolist() == [7] * 6
    with pytest.raises(UninitialisedError, match="byte 6"):
        memory.read(address, 8)
    memory.invalidate(address + 2, 1)
    with pytest.raises(UninitialisedError, match="byte 2"):
        memory.read(address, 6)


def test_strided_view_touches_only_its_own_elements():
    memory = Memory()
    address = memory.allocate(28)
    memory.view(address, np.float32, (2, 2), (2, 4), write=True)[...] = [[1, 2], [3, 4]]
    assert memory.view(address + 24, np.float32, (4,), (-2,)).tolist() == [4, 2, 3, 1]
    assert memory.view(0, np.float32, (0, 3), (3, 1)).shape == (0, 3)
    with pytest.raises(UninitialisedError, match=r"element \(1,\)"):
        memory.view(address, np.float32, (2,), (1,))
    with pytest.raises(OutOfBoundsError):
        memory.view(address, np.float32, (2, 2), (2, 5), write=True)


def test_a_sample_of_a_huge_grid_indexes_past_32_bits():
    memory = Memory()
    address = memory.allocate(2**33)
    body = "mul.wide.u32 %d0, %b, %n; cvt.u64.u32 %d1, %t; add.u64 %d0, %d0, %d1; add.u64 %d0, %d0, %a0;"
    program = snippet(body + "st.global.u8 [%d0], %t;")
    stats = launch(program, memory, (2**25, 1, 1), (256, 1, 1), [np.uint64(address)], blocks=[0, 2**25 - 1])
    assert stats.threads == 512
    assert memory.read(address + 2**33 - 256, 256).tolist() == list(range(256))


@pytest.mark.parametrize(
    "body",
    [
        "wgmma.fence.sync.aligned;",
        "add.wobbly.f32 %r0, %r1, %r2;",
        "ld.global.wobbly.u32 %r0, [%a0];",
        "bar.sync 0, 64;",
        "mov.u32 %r0, %clock;",
        "ret; call.uni vprintf, (%a0);",
    ],
)
def test_whatever_is_not_emulated_fails_at_parse_time(body):
    with pytest.raises(UnknownInstructionError, match="line 6"):
        snippet(body)


@pytest.mark.parametrize(
    "text", ["", "nonsense", ".entry a() { ret; } .entry b() { ret; }", ".entry a() { bra b; }"]
)
def test_malformed_modules_are_refused(text):
    with pytest.raises(ParseError):
        parse(text)


@pytest.mark.parametrize(
    "change",
    [
        {"args": []},
        {"args": [np.uint32(0)]},
        {"args": [0]},
        {"grid": (0, 1, 1)},
        {"grid": (1, 65536, 1)},
        {"block": (1, 1, 65)},
        {"block": (64, 32, 1)},
        {"shared_bytes": 48 * 1024 + 1},
        {"blocks": [1]},
    ],
    ids=str,
)
def test_launches_that_cuda_would_refuse(change):
    valid = {"grid": (1, 1, 1), "block": (1, 1, 1), "args": [np.uint64(0)]}
    with pytest.raises(LaunchError, match="kernel snippet"):
        launch(snippet("ret;"), Memory(), **valid | change)


def test_loop_instructions_follow_cycles_not_the_order_of_the_text():
    body = """
        bra first;
        after: div.u32 %r0, %r0, 3; ret;
        first: rem.u32 %r0, %t, 5;
        again: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 9; @%p0 bra again;
        bra after;"""
    assert [instruction.name for instruction in snippet(body).loop_instructions()] == ["add", "setp", "bra"]


def test_instructions_are_counted_for_each_thread_and_warp():
    baseline = run(snippet("", 0), 1, 64)
    stats = run(snippet("setp.ge.u32 %p0, %t, 3; @%p0 bra out; add.u32 %r0, %t, 1; out:", 0), 1, 64)
    assert stats.thread_instructions - baseline.thread_instructions == 2 * 64 + 3
    assert stats.warp_instructions - baseline.warp_instructions == 2 * 2 + 1
    with pytest.raises(ValueError, match="count=True"):
        _ = stats.sector_use
