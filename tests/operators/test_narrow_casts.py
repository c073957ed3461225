"""Casts to and from the narrow types, on every code and at every rounding boundary, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from single_node import assert_identical, run_node, type_code

import tercet

FLOAT8S = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FINITE = ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
E8M0 = "float8_e8m0fnu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def cast(x, dtype, attributes="", **options):
    return run_node(f"Cast <to = {type_code(dtype)}{attributes}>", x, output=dtype, **options)


def every_value(name):
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(np.dtype(name)).bits
    return np.arange(1 << bits).astype(np.uint8).view(name)


def boundaries():
    """Every bfloat16, which includes each narrow type's values and ties, and the float32 on either side."""
    centres = np.arange(1 << 16, dtype=np.uint32) << 16
    return np.concatenate([centres - 1, centres, centres + 1]).view(np.float32)


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        *((name, "cpu") for name in (*FLOAT8S, *FINITE, *INTEGERS, E8M0)),
        ("float8_e5m2", "cuda"),
        (E8M0, "cuda"),
    ],
)
def test_every_code_decodes(name, provider):
    x = every_value(name)
    assert_identical(cast(x, np.float32, provider=provider), x.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize(("name", "provider"), [*((name, "cpu") for name in FLOAT8S), (FLOAT8S[1], "cuda")])
def test_float8_rounds_to_even(name, provider, saturate):
    x, largest = boundaries(), float(ml_dtypes.finfo(np.dtype(name)).max)
    expected = (np.clip(x, -largest, largest) if saturate else x).astype(name)
    assert_identical(cast(x, name, f", saturate = {saturate}", provider=provider), expected)


@pytest.mark.parametrize("name", FINITE)
def test_types_without_nan_always_saturate(name):
    x = boundaries()[~np.isnan(boundaries())]
    assert_identical(cast(x, name, ", saturate = 0"), x.astype(name))


def test_float64_is_rounded_once():
    x = np.array([1.0625, 1.0625 + 1e-12, 2.0**-10, 2.0**-10 + 1e-15, -1e300])
    assert cast(x, "float8_e4m3fn").astype(np.float64).tolist() == [1, 1.125, 0, 2.0**-9, -448]


@pytest.mark.parametrize(("opset", "expected"), [(23, np.nan), (24, 240)])
def test_infinity_saturates_in_fnuz_from_opset_24(opset, expected):
    actual = cast(np.float32([np.inf, 1e9]), "float8_e4m3fnuz", opset=opset)
    assert_identical(actual.astype(np.float32), np.float32([expected, 240]))


@pytest.mark.parametrize(("mode", "saturate"), [("up", 1), ("down", 1), ("nearest", 1), ("nearest", 0)])
def test_powers_of_two(mode, saturate):
    x = abs(boundaries())
    wide = x.astype(np.float64)
    exponent = {
        "up": np.ceil(np.log2(wide)),
        "down": np.floor(np.log2(wide)),
        "nearest": np.floor(np.log2(wide / 0.75)),
    }
    expected = 2.0 ** np.clip(exponent[mode], -127, 127)
    if not saturate:
        expected[(wide < 2.0**-127) | (wide > 2.0**127)] = np.nan
    actual = cast(x, E8M0, f', saturate = {saturate}, round_mode = "{mode}"')
    assert_identical(actual.astype(np.float64), expected)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("x", [np.arange(-300, 300, dtype=np.int32), boundaries()], ids=["int", "float"])
def test_integers_wrap_and_floats_truncate(name, x):
    np.testing.assert_array_equal(cast(x, name).view(np.uint8), x.astype(name).view(np.uint8))


@pytest.mark.parametrize(
    ("source", "target"), [("int4", "float8_e5m2"), ("float4_e2m1fn", "int4"), ("float8_e5m2fnuz", "bool")]
)
def test_between_narrow_types(source, target):
    x = every_value(source)
    assert_identical(cast(x, target), x.astype(np.float32).astype(target))


@pytest.mark.parametrize(("op", "expected"), [("IsNaN", np.isnan), ("IsInf", np.isinf)])
def test_special_values_are_found_in_float8(op, expected):
    x = every_value("float8_e5m2")
    assert_identical(run_node(op, x, output=np.bool_), expected(x.astype(np.float32)))


@pytest.mark.parametrize(
    ("source", "target"), [("uint16", "float16"), ("int64", "complex64"), ("int4", "float4_e2m1fn")]
)
def test_bit_cast_keeps_every_bit(source, target):
    x = np.arange(-(1 << 15), 1 << 15).astype(source)
    actual = run_node(f"BitCast <to = {type_code(target)}>", x, output=target)
    assert (actual.dtype, actual.tobytes()) == (np.dtype(target), x.tobytes())


def test_bit_cast_needs_equal_widths():
    with pytest.raises(tercet.Error, match="width"):
        run_node(f"BitCast <to = {type_code('int4')}>", np.uint8([1]), output="int4")
