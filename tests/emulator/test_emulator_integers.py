"""Integer instructions against Python's unbounded integers."""

import itertools

import numpy as np
import pytest
from emulator_harness import evaluate, per_thread

DTYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in ("si", "uu") for size in (2, 4, 8)
}


def interesting(dtype):
    limits = np.iinfo(dtype)
    random = np.random.default_rng(0).integers(limits.min, limits.max, 8, dtype).tolist()
    return [value for value in (0, 1, 7, -1, -7, limits.min, limits.max, *random) if value >= limits.min]


def wrapped(values, dtype):
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def check(opcode, reference, result, *sources):
    """Each source is a dtype and the values to try; all combinations run."""
    rows = list(itertools.product(*(values for _, values in sources)))
    columns = [np.array(column, dtype) for column, (dtype, _) in zip(zip(*rows), sources)]
    expected = wrapped([reference(*row) for row in rows], result)
    np.testing.assert_array_equal(evaluate(opcode, result, *columns), expected)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("name", DTYPES)
def test_arithmetic_wraps_and_division_truncates(name):
    dtype = DTYPES[name]
    width, anything = 8 * dtype.itemsize, (dtype, interesting(dtype))
    nonzero = (dtype, [value for value in anything[1] if value])
    for opcode, reference in {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> width,
        "div": truncated,
        "rem": lambda a, b: a - truncated(a, b) * b,
        "min": min,
        "max": max,
    }.items():
        check(f"{opcode}.{name}", reference, dtype, anything, nonzero)
    if width < 64:
        wide = np.dtype(f"{dtype.kind}{width // 4}")
        check(f"mad.wide.{name}", lambda a, b, c: a * b + c, wide, anything, anything, (wide, [0, 99]))


@pytest.mark.parametrize("name", DTYPES)
def test_shifts_clamp_their_amount(name):
    dtype = DTYPES[name]
    sources = (dtype, interesting(dtype)), (np.uint32, [0, 1, 15, 16, 31, 32, 63, 64, 65536, 2**32 - 1])
    check(f"shr.{name}", lambda a, n: a >> n, dtype, *sources)
    check(f"shl.b{name[1:]}", lambda a, n: a << min(n, 64), dtype, *sources)


@pytest.mark.parametrize("name", ["u32", "s32", "u64", "s64"])
def test_bit_fields(name):
    dtype = DTYPES[name]
    top, anything = 8 * dtype.itemsize - 1, (dtype, interesting(dtype))
    spans = (np.uint32, [0, 1, 5, 31, 32, 40, 64, 200])

    def extract(a, start, length):
        sign = a >> min(start + length - 1, top) & 1 if length and dtype.kind == "i" else 0
        return sum((a >> start + i & 1 if i < length and start + i <= top else sign) << i for i in range(64))

    def insert(field, base, start, length):
        mask = (1 << length) - 1 << start
        return base & ~mask | field << start & mask

    check(f"bfe.{name}", extract, dtype, anything, spans, spans)
    check(f"bfi.b{name[1:]}", insert, dtype, anything, (dtype, [0, 0x5A5A5A5A]), spans, spans)
    check(f"bfind.{name}", lambda a: max(a, ~a).bit_length() - 1, np.uint32, anything)


@pytest.mark.parametrize("width", [32, 64])
def test_bit_counts(width):
    dtype = DTYPES[f"u{width}"]
    anything = dtype, interesting(dtype)
    check(f"popc.b{width}", int.bit_count, np.uint32, anything)
    check(f"clz.b{width}", lambda a: width - a.bit_length(), np.uint32, anything)
    check(f"brev.b{width}", lambda a: int(f"{a:0{width}b}"[::-1], 2), dtype, anything)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("prmt.b32 %r0, 0x33221100, 0x77665544, 0x7531;", 0x77553311),
        ("prmt.b32 %r0, 0x00007F80, 0, 0x9810;", 0x00FF7F80),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1A;", 0x1A),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("shf.r.clamp.b32 %r0, 5, 9, 40;", 9),
        ("add.sat.s32 %r0, 2147483647, 5;", 2**31 - 1),
        ("add.cc.u32 %r1, -1, 1; addc.cc.u32 %r1, -1, 0; addc.u32 %r0, 4, 0;", 5),
        ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 4, 0;", 3),
        ("mov.b32 %r1, {1, 2}; mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0};", 0x00010002),
        ("mov.u32 %r1, 0x1280; cvt.s32.s8 %r0, %r1;", 0xFFFFFF80),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
        ("cvt.sat.u8.s32 %r0, -3;", 0),
        ("set.lt.u32.s32 %r0, -1, 0;", 0xFFFFFFFF),
        ("set.lt.f32.u32 %r0, 1, 2;", 0x3F800000),
        ("mov.pred %p2, 0; setp.gt.and.s32 %p0|%p1, 1, 2, !%p2; @%p1 add.u32 %r0, %r0, 1; @%p0 trap;", 1),
        ("mov.u32 %r1, 3; { .reg .b32 %r1; mov.u32 %r1, 4; } mov.u32 %r0, %r1;", 3),
    ],
)
def test_worked_examples(body, expected):
    assert per_thread(body, threads=1)[0] == expected
