"""Floating-point instructions against exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from emulator_harness import assert_same_floats, evaluate

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = ["rn", "rz", "rm", "rp"]
NAN, INF = math.nan, math.inf


def rounded(exact, dtype, mode):
    info = ml_dtypes.finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit) * unit
    if abs(result) <= float(info.max):
        return float(result)
    limit = INF if mode in ("rn", "rp" if exact > 0 else "rm") else float(info.max)
    return limit if exact > 0 else -limit


def samples(dtype, seed):
    """Finite and nonzero: half from the whole range, half near one so that sums cancel."""
    rng = np.random.default_rng(seed)
    values = np.frombuffer(rng.bytes(150 * np.dtype(dtype).itemsize), dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values) & (values != 0)][:100]
    return np.concatenate([values, rng.normal(size=100).astype(dtype)])


def exactly(function, dtype, mode, *operands):
    rows = zip(*(operand.astype(object if operand.dtype.kind in "iu" else float) for operand in operands))
    return [rounded(function(*map(Fraction, row)), dtype, mode) for row in rows]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", DTYPES)
def test_arithmetic_rounds_once(name, mode):
    dtype = DTYPES[name]
    a, b, c = (samples(dtype, seed) for seed in range(3))
    c[-50:] = -(a[-50:] * b[-50:])
    for opcode, function, operands in [
        ("add", lambda x, y: x + y, (a, b)),
        ("sub", lambda x, y: x - y, (a, b)),
        ("mul", lambda x, y: x * y, (a, b)),
        ("div", lambda x, y: x / y, (a, b)),
        ("fma", lambda x, y, z: x * y + z, (a, b, c)),
    ]:
        actual = evaluate(f"{opcode}.{mode}.{name}", dtype, *operands).astype(float)
        np.testing.assert_array_equal(actual, exactly(function, dtype, mode, *operands), err_msg=opcode)


def test_fma_is_not_rounded_through_float64():
    a, b, c = np.float32([[1 + 2**-12], [1 + 2**-12], [2**-80]])  # the product alone is a tie
    assert evaluate("fma.rn.f32", np.float32, a, b, c)[0] == 1 + 2**-11 + 2**-23


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_fma_special_values(name):
    huge = np.finfo(DTYPES[name]).max
    rows = [
        (INF, 0, 1, NAN),
        (huge, 2, -INF, -INF),
        (huge, 2, -huge, huge),
        (-0.0, 1, -0.0, -0.0),
        (1, 1, -1, 0),
    ]
    *operands, expected = np.array(rows, DTYPES[name]).T
    assert_same_floats(evaluate(f"fma.rn.{name}", DTYPES[name], *operands), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f16", "bf16", "f32"])
def test_conversions_round_once(name, mode):
    dtype = DTYPES[name]
    near_tie = 2 ** -(ml_dtypes.finfo(dtype).nmant + 1)
    sources = {
        "f64": np.append(samples(np.float64, 0), 1 + near_tie + 2**-50),
        "s64": np.append(samples(np.float64, 1).view(np.int64), 2**60 + int(2**60 * near_tie) + 1),
        "u64": samples(np.float64, 2).view(np.uint64),
        "s32": samples(np.float32, 3).view(np.int32),
    }
    for source, values in sources.items():
        actual = evaluate(f"cvt.{mode}.{name}.{source}", dtype, values).astype(float)
        np.testing.assert_array_equal(actual, exactly(Fraction, dtype, mode, values), err_msg=source)


@pytest.mark.parametrize(
    ("opcode", "dtype", "expected"),
    [
        ("cvt.rni.s32.f32", np.int32, [2, -2, 2**31 - 1, -(2**31), 0]),
        ("cvt.rzi.u32.f32", np.uint32, [2, 0, 2**32 - 1, 0, 0]),
        ("cvt.rpi.s8.f32", np.int8, [3, -1, 127, -128, 0]),
        ("cvt.rmi.s64.f32", np.int64, [2, -2, 2**63 - 1, -(2**63), -(2**63)]),
        ("cvt.rzi.u64.f32", np.uint64, [2, 0, 2**64 - 1, 0, 2**63]),
        ("cvt.sat.f32.f32", np.float32, [1, 0, 1, 0, 0]),
    ],
)
def test_conversions_saturate(opcode, dtype, expected):
    assert evaluate(opcode, dtype, np.float32([2.5, -1.5, 1e30, -INF, NAN])).tolist() == expected


@pytest.mark.parametrize("name", DTYPES)
def test_max_and_min_drop_nan_unless_asked(name):
    dtype = DTYPES[name]
    a, b = np.array([[1, NAN, 3, NAN, 0.0, -0.0], [2, 2, NAN, NAN, -0.0, 0.0]], dtype)
    assert_same_floats(evaluate(f"max.{name}", dtype, a, b), [2, 2, 3, NAN, 0.0, 0.0])
    assert_same_floats(evaluate(f"min.{name}", dtype, a, b), [1, 2, 3, NAN, -0.0, -0.0])
    assert_same_floats(evaluate(f"max.NaN.{name}", dtype, a, b), [2, NAN, NAN, NAN, 0.0, 0.0])


@pytest.mark.parametrize("name", DTYPES)
def test_unordered_comparisons_are_true_for_nan(name):
    a, b = np.array([[1, 2, 3, NAN], [2, 2, 2, 2]], DTYPES[name])
    for comparison, ordered in {
        "eq": "010",
        "ne": "101",
        "lt": "100",
        "le": "110",
        "gt": "001",
        "ge": "011",
    }.items():
        expected = [digit == "1" for digit in ordered]
        assert evaluate(f"setp.{comparison}.{name}", bool, a, b).tolist() == [*expected, False]
        assert evaluate(f"setp.{comparison}u.{name}", bool, a, b).tolist() == [*expected, True]


def test_ftz_flushes_operands_and_results():
    a, b = np.float32([[1e-40, -1e-30, 1], [1e30, 1e-10, 2]])
    assert_same_floats(evaluate("mul.ftz.f32", np.float32, a, b), [0.0, -0.0, 2])


def test_copysign_takes_the_sign_from_its_first_operand():
    assert evaluate("copysign.f32", np.float32, np.float32([-1]), np.float32([5]))[0] == -5


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_pairs_work_on_both_halves(name):
    dtype = DTYPES[name]
    a, b = np.random.default_rng(0).normal(size=(2, 64)).astype(dtype)
    for opcode, expected in {"add.rn": a + b, "mul": a * b, "max.NaN": np.maximum(a, b)}.items():
        actual = evaluate(f"{opcode}.{name}x2", np.uint32, a.view(np.uint32), b.view(np.uint32))
        assert_same_floats(actual.view(dtype), expected)
    masks = evaluate(f"set.gt.u32.{name}x2", np.uint32, a.view(np.uint32), b.view(np.uint32))
    np.testing.assert_array_equal(masks.view(np.uint16), np.where(a > b, 0xFFFF, 0))
    packed = evaluate(f"cvt.rn.{name}x2.f32", np.uint32, np.float32([1]), np.float32([2]))
    assert packed.view(dtype).tolist() == [2, 1]
