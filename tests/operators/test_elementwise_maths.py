"""Maths functions, integer arithmetic and activations, at the values where they usually go wrong."""

import itertools
import math

import numpy as np
import pytest
import support
from single_node import PROVIDERS, assert_identical, node_model, run_both, run_node

import tercet

EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 7, 100, -100, np.inf, -np.inf, np.nan])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_both = pytest.mark.parametrize("provider", PROVIDERS)


def pairs(first, second):
    return (
        np.array(column, kind.dtype)
        for column, kind in zip(zip(*itertools.product(first, second)), (first, second))
    )


@pytest.mark.parametrize(
    ("op", "exact"),
    {
        "Exp": np.exp,
        "Expm1": np.expm1,
        "Log": np.log,
        "Log1p": np.log1p,
        "Tanh": np.tanh,
        "Erf": np.vectorize(math.erf),
    }.items(),
)
def test_float32_approximations_are_within_two_ulp(op, exact):
    every_exponent = np.arange(0, 1 << 32, 40009).astype(np.uint32).view(np.float32)
    x = np.concatenate([every_exponent, np.linspace(-5, 5, 100001, dtype=np.float32), EDGES])
    actual, expected = run_node(op, x, opset=29), exact(x.astype(np.float64))
    rounded = expected.astype(np.float32)
    ordinary = np.isfinite(rounded) & (expected != 0)
    assert (abs(actual - expected) / np.spacing(abs(rounded)))[ordinary].max() < 2
    assert_identical(actual[~ordinary], rounded[~ordinary])


@pytest.mark.parametrize("op", ["Sin", "Tan", "Acos", "Atan", "Sinh", "Acosh", "Atanh", "Expm1", "Log1p"])
def test_cuda_has_the_maths_library(op):
    x = np.append(EDGES, np.float32(1e9))
    expected = getattr(np, op.lower().replace("a", "arc", op[0] == "A"))(x)
    np.testing.assert_allclose(run_node(op, x, provider="cuda", opset=29), expected, rtol=1e-6)


@on_both
@pytest.mark.parametrize(("fmod", "expected"), [(0, np.mod), (1, np.fmod)])
@pytest.mark.parametrize(
    "values", [EDGES, np.int32([0, 1, -1, 7, -7, 3, -3, -(2**31)])], ids=["float", "int"]
)
def test_mod_follows_numpy(provider, fmod, expected, values):
    a, b = pairs(values, values)
    assert_identical(run_node(f"Mod <fmod = {fmod}>", a, b, provider=provider), expected(a, b))


@on_both
def test_integer_powers_are_exact(provider):
    cases = [
        (3, 39),
        (-7, 21),
        (2, 62),
        (0, 0),
        (0, 64),
        (1, 10**12),
        (-1, 10**12 + 1),
        (-1, -2),
        (-1, -3),
        (2, -1),
    ]
    x, y = np.int64(cases).T
    expected = [3**39, (-7) ** 21, 2**62, 1, 0, 1, -1, 1, -1, 0]
    assert run_node("Pow", x, y, provider=provider).tolist() == expected


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -2, 1.5])
def test_constant_exponents_behave_as_pow(exponent):
    actual = run_node("Pow", EDGES, np.float32([[exponent]]), constant=[1])
    expected = np.power(EDGES, np.full((1, EDGES.size), exponent, np.float32))
    np.testing.assert_allclose(actual, expected, rtol=3e-7, strict=True)


def test_a_large_integer_exponent_keeps_its_parity():
    assert run_node("Pow", np.float32([-1, -1]), np.int64([2**30 + 1, 2**30])).tolist() == [-1, 1]


@on_both
@pytest.mark.parametrize(("direction", "shift"), [("LEFT", np.left_shift), ("RIGHT", np.right_shift)])
def test_shifts_take_any_count(provider, direction, shift):
    x, counts = pairs(np.int8([1, -1, 100, -128]), np.int8([0, 3, 7, 8, 100, -1]))
    actual = run_node(f'BitShift <direction = "{direction}">', x, counts, provider=provider)
    assert_identical(actual, shift(x, counts))


def test_erf_takes_integers_at_opset_9():
    assert run_node("Erf", np.int32([-9, -1, 0, 1, 9]), opset=9).tolist() == [-1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "call",
    [
        "Elu <alpha = 0.3>",
        "Selu",
        "Celu <alpha = 2.0>",
        "Softplus",
        "Mish",
        'Gelu <approximate = "tanh">',
        "com.microsoft.Gelu",
        "com.microsoft.FastGelu",
        "com.microsoft.QuickGelu",
        "com.microsoft.QuickGelu <alpha = 0.5>",
    ],
)
def test_activations_hold_at_large_inputs(call):
    x = np.concatenate([support.normal(50) * 3, np.float32([-1e4, -90, 0, 90, 1e4])])
    np.testing.assert_allclose(*run_both(call, x), rtol=1e-5, atol=1e-6)


@on_both
@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
def test_gelu_with_a_bias(provider, op):
    results = run_both(f"com.microsoft.{op}", support.normal(2, 3, 20), support.normal(20), provider=provider)
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("a", "b"),
    [(np.array(["a", "b", ""], object), np.array("z", object)), (np.array([1j, 2, 3 + 4j]), np.array(5j))],
)
def test_where_takes_types_without_arithmetic(a, b):
    condition = np.array([[True, False, True], [False, False, True]])
    assert run_node("Where", condition, a, b, output=a.dtype).tolist() == np.where(condition, a, b).tolist()


@pytest.mark.parametrize(
    "bounds",
    [
        np.int64([2**60, 2**60 + 30001, 3]),
        np.int16([9, -9, -4]),
        np.int32([5, 0, 1]),
        np.float32([1, 3000, 0.5]),
    ],
)
def test_range(bounds):
    assert_identical(*run_both("Range", *(np.array(bound) for bound in bounds)))


@pytest.mark.parametrize(
    ("call", "arrays", "cause"),
    [
        ("Range", np.float32([[0], [1], [0]]), "delta is 0"),
        ("Range", np.float32([[0], [np.nan], [1]]), "finite"),
        ("Range", np.int64([[0], [2**62], [1]]), "too large"),
        ("Mod <fmod = 2>", np.int32([[1], [1]]), "fmod"),
        ('BitShift <direction = "UP">', np.uint8([[1], [1]]), "direction"),
        ('Gelu <approximate = "fast">', np.float32([[1]]), "approximate"),
    ],
)
def test_faults_are_named(call, arrays, cause):
    with pytest.raises(tercet.Error, match=cause):
        support.run(*node_model(call, arrays))
