"""Planted bugs must be caught, and their correct twins must pass."""

import numpy as np
import pytest
from emulator_harness import Uninitialised, run, snippet

from gpu_ep.emulator import (
    Memory,
    MisalignedError,
    OutOfBoundsError,
    RaceError,
    UninitialisedError,
    launch,
    launcher,
    races,
)

# %d0 is the thread's own word of global memory; %r1 and %r2 are its own and its neighbour's shared word.
PRELUDE = """
    .shared .align 16 .b8 s[256]; .shared .align 16 .b8 next[256]; .local .align 4 .b8 l[8];
    mad.wide.u32 %d0, %i, 4, %a0; mov.u32 %r3, s; mad.lo.u32 %r1, %t, 4, %r3; xor.b32 %r2, %r1, 4;
    setp.eq.u32 %p0, %i, 0; setp.eq.u32 %p1, %i, 1; setp.eq.u32 %p2, %i, 127;
"""
READ, WRITE = "ld.global.u32 %r0, [%a0];", "st.global.u32 [%a0], 1;"
FILL, PEEK = "st.shared.u32 [%r1], 1;", "ld.shared.u32 %r0, [%r2];"
ADD = "red.global.add.u32 [%a0], 1;"

TWINS = {
    "past the end": (OutOfBoundsError, "st.global.u32 [%d0+4], 1;", "st.global.u32 [%d0], 1;"),
    "before the start": (OutOfBoundsError, "ld.global.u8 %h0, [%d0+-1];", "ld.global.u8 %h0, [%d0+3];"),
    "truncated pointer": (OutOfBoundsError, "and.b64 %d0, %d0, 0xFFFFFFFF; ld.u32 %r0, [%d0];", READ),
    "past a shared array": (OutOfBoundsError, "st.shared.u32 [%r1+4], 1;", FILL),
    "past a local array": (OutOfBoundsError, "st.local.u32 [l+8], 1;", "st.local.u32 [l+4], 1;"),
    "shared address used as generic": (
        OutOfBoundsError,
        "cvt.u64.u32 %d1, %r1; st.u32 [%d1], 1;",
        "cvt.u64.u32 %d1, %r1; cvta.shared.u64 %d1, %d1; st.u32 [%d1], 1; ld.shared.u32 %r0, [%r1];",
    ),
    "misaligned vector": (
        MisalignedError,
        "ld.global.v4.u32 {%r4, %r5, %r6, %r7}, [%a0+8];",
        "ld.global.nc.L1::no_allocate.v4.u32 {%r4, %r5, %r6, %r7}, [%a0+16];",
    ),
    "misaligned shared": (MisalignedError, "@%p0 st.shared.u32 [s+2], 1;", "@%p0 st.shared.u16 [s+2], 1;"),
    "uninitialised global": (
        UninitialisedError,
        "@%p0 st.u16 [%a1], 1; @%p0 ld.u32 %r0, [%a1];",
        "@%p0 st.u32 [%a1], 1; @%p0 ld.u16 %h0, [%a1+2];",
    ),
    "atomic on uninitialised": (UninitialisedError, "red.global.add.u32 [%a1], 1;", ADD),
    "another block's shared": (UninitialisedError, f"@%p0 {FILL} bar.sync 0; ld.shared.u32 %r0, [s];", FILL),
    "uninitialised local": (
        UninitialisedError,
        "@%p0 st.local.u32 [l], 1; ld.local.u32 %r0, [l];",
        "st.local.u32 [l], 1; ld.local.u32 %r0, [l];",
    ),
    "two writes at once": (RaceError, WRITE, f"@%p0 {WRITE} @%p0 {WRITE}"),
    "write then write": (RaceError, f"@%p0 {WRITE} @%p1 {WRITE}", f"@%p0 {WRITE} bar.sync 0; @%p1 {WRITE}"),
    "write then read": (RaceError, f"@%p0 {WRITE} @%p2 {READ}", f"@%p2 {WRITE} @%p2 {READ}"),
    "one of two readers writes": (
        RaceError,
        f"@%p0 {READ} @%p1 {READ} @%p1 {WRITE}",
        f"@%p1 {READ} @%p1 {WRITE}",
    ),
    "one of many readers writes": (RaceError, f"{READ} @%p2 {WRITE}", READ),
    "barrier does not order blocks": (
        RaceError,
        f"@%p0 {READ} bar.sync 0; @%p2 {WRITE}",
        f"@%p0 {READ} bar.sync 0; @%p1 {WRITE}",
    ),
    "narrow write under wide read": (
        RaceError,
        f"@%p0 {READ} @%p2 st.u8 [%a0+3], 1;",
        f"@%p0 {READ} @%p2 st.u8 [%a0+4], 1;",
    ),
    "wide read over narrow write": (
        RaceError,
        f"@%p0 st.u8 [%a0+3], 1; @%p2 {READ}",
        "@%p0 st.u8 [%a0+3], 1; @%p2 st.u8 [%a0+2], 1;",
    ),
    "plain read of an atomic": (RaceError, READ + ADD, "ld.relaxed.gpu.global.u32 %r0, [%a0];" + ADD),
    "plain write under an atomic": (
        RaceError,
        f"@%p0 {WRITE} {ADD}",
        "st.volatile.global.u32 [%a0], 1;" + ADD,
    ),
    "shared without a barrier": (RaceError, FILL + PEEK, f"{FILL} bar.sync 0; {PEEK}"),
    "shared reused too early": (
        RaceError,
        f"{FILL} bar.sync 0; {PEEK} {FILL}",
        f"{FILL} bar.sync 0; {PEEK} bar.sync 0; {FILL}",
    ),
    "warp barrier does not order warps": (
        RaceError,
        f"xor.b32 %r2, %r1, 128; {FILL} bar.warp.sync -1; {PEEK}",
        f"{FILL} bar.warp.sync -1; {PEEK}",
    ),
}


@pytest.mark.parametrize("batch_threads", [64, 128], ids=["two batches", "one batch"])
@pytest.mark.parametrize("name", TWINS)
def test_bug_is_caught_and_its_twin_passes(name, batch_threads, monkeypatch):
    monkeypatch.setattr(launcher, "BATCH_THREADS", batch_threads)
    error, wrong, right = TWINS[name]
    arguments = np.zeros(128, np.uint32), Uninitialised(4)
    assert run(snippet(PRELUDE + right, 2), 2, 64, *arguments).threads == 128
    with pytest.raises(error, match=r"kernel snippet, line \d+ .*block \(.*thread \("):
        run(snippet(PRELUDE + wrong, 2), 2, 64, *arguments)


def test_reads_are_remembered_when_there_are_too_many_to_keep_waiting(monkeypatch):
    monkeypatch.setattr(races, "MAX_PENDING", 0)
    with pytest.raises(RaceError, match="another thread's read"):
        run(snippet(f"{PRELUDE} @%p0 {READ} @%p2 {WRITE}"), 2, 64, np.zeros(128, np.uint32))


def test_dynamic_shared_memory_ends_where_the_launch_says():
    program = snippet("st.shared.u32 [d+60], 1;", 0, ".extern .shared .align 4 .b8 d[];")
    run(program, 1, 1, shared_bytes=64)
    with pytest.raises(OutOfBoundsError, match="offset 60 of the 60-byte shared array d"):
        run(program, 1, 1, shared_bytes=60)


COPY = "mad.wide.u32 %d1, %i, 4, %a0; mad.wide.u32 %d2, %i, 4, %a1; ld.u32 %r0, [%d1]; st.u32 [%d2], %r0;"


def copy_words(memory, source, target, count, **options):
    launch(
        snippet(COPY, 2), memory, (1, 1, 1), (count, 1, 1), [np.uint64(source), np.uint64(target)], **options
    )


@pytest.fixture
def arena():
    memory = Memory()
    address = memory.allocate(1024)
    memory.write(address, np.arange(256, dtype=np.uint32))
    return memory, address


def test_extents_bound_tensors_within_an_arena(arena):
    memory, address = arena
    extents = [(address + 4, 32), (address + 520, 36)]
    copy_words(memory, address + 4, address + 520, 8, extents=extents)
    assert memory.read(address + 520, 32).view(np.uint32).tolist() == list(range(1, 9))
    with pytest.raises(OutOfBoundsError, match=r"thread \(8, 0, 0\).*offset 32 of the 32-byte extent"):
        copy_words(memory, address + 4, address + 520, 9, extents=extents)


def test_overlapping_extents_race_unless_in_place(arena):
    memory, address = arena
    copy_words(memory, address, address, 8, extents=[(address, 32), (address, 32)])
    with pytest.raises(RaceError):
        copy_words(memory, address, address + 4, 8, extents=[(address, 32), (address + 4, 32)])


def test_use_after_free(arena):
    memory, address = arena
    memory.free(address)
    with pytest.raises(OutOfBoundsError, match="freed"):
        copy_words(memory, address, memory.allocate(1024), 8)


def test_one_instruction_may_address_several_allocations():
    a, b = np.zeros((2, 8), np.uint32)
    body = (
        "setp.lt.u32 %p0, %i, 3; selp.b64 %d0, %a0, %a1, %p0; mad.wide.u32 %d0, %i, 4, %d0; st.u32 [%d0], 1;"
    )
    run(snippet(body, 2), 1, 8, a, b)
    assert (a.tolist(), b.tolist()) == ([1] * 3 + [0] * 5, [0] * 3 + [1] * 5)
