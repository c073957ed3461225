"""Reduce, Accumulate, TopK and Find on CUDA, in each of their regimes."""

import ml_dtypes
import numpy as np
import pytest
from cuda_audit import audit
from cuda_checked import checked, graph
from support import normal

from gpu_ep.devices.emulated import SM_COUNT


def integers(shape, dtype, low=0, high=100):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def with_ties_and_special_values(shape, dtype):
    x = integers(shape, np.int32, -40, 40).astype(dtype)
    special = np.random.default_rng(1).choice(x.size, min(x.size // 3, 12), replace=False)
    x.flat[special] = np.resize([np.nan, -np.inf, -0.0, np.inf, 0.0, -np.nan], special.size)
    return x


@pytest.mark.parametrize(
    ("node", "x", "kernels"),
    [
        ("ArgMax<axis = 1>", with_ties_and_special_values((40, 37), np.float32), ["held"]),
        (
            "ArgMin<axis = 1, select_last_index = 1>",
            with_ties_and_special_values((3, 50, 16), np.float16),
            ["held"],
        ),
        ("ArgMax<axis = 1>", integers((2, 50257), np.float32), ["reduce_part", "reduce_part", "finish_part"]),
        ("ReduceSum<axes = [1]>", integers((5, 1501), np.int64, -(2**62), 2**62), ["streamed"]),
        ("ReduceMin<axes = [0]>", integers((9000, 24), np.uint8, 3, 256), ["reduce_part", "finish_part"]),
        ("ReduceProd<axes = [1]>", integers((7, 1), np.int32), ["held"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reductions(node, x, kernels):
    assert checked(*graph(f"y = {node}(x)", opset=12, x=x)).kernels == kernels


def accumulated(node, x, axis):
    return graph(f"y = {node}(x, axis)", opset=26, constants={"axis": np.array(axis)}, x=x)


@pytest.mark.parametrize("shape", [(70, 3, 1), (3, 300, 1), (2, 37, 3), (2, 9, 70), (1, 1, 1), (2, 700, 5)])
@pytest.mark.parametrize("node", ["CumSum", "CumSum<reverse = 1, exclusive = 1>"])
def test_running_sums_of_any_shape(node, shape):
    checked(*accumulated(node, integers(shape, np.int64, -(2**62), 2**62), 1))


def test_one_long_running_sum_fills_the_gpu():
    report = checked(*accumulated("CumSum", integers((40_000,), np.int64), 0))
    assert report.kernels == ["part_totals", "running_totals", "running_totals"]
    assert report.blocks[0] >= SM_COUNT and report.sector_use > 0.95


def test_16_bit_running_totals_are_kept_in_float32():
    checked(*accumulated("CumSum", np.ones((2, 500), ml_dtypes.bfloat16), 1), exact=True)
    checked(*accumulated("CumProd", 1 + normal(3, 40) / 10, 1))


def top_k(x, k, largest=1):
    return graph(f"y, i = TopK<largest = {largest}>(x, k)", "y, i", 24, {"k": np.array([k])}, x=x)


@pytest.mark.parametrize(
    ("shape", "k", "kernels"),
    [
        ((300, 5), 2, ["select"]),
        ((3, 1), 1, ["select"]),
        ((3, 1000), 1, ["select"]),
        ((2, 700), 700, ["select"]),
        ((2, 5000), 200, ["select"] * 2),
        ((2, 5300), 256, ["select"] * 3),
        ((2, 2100), 300, ["select", "merge", "merge"]),
        ((1, 4500), 4500, ["select", "merge", "merge", "merge"]),
    ],
)
def test_top_k_is_stable_and_puts_nan_above_numbers(shape, k, kernels):
    assert checked(*top_k(with_ties_and_special_values(shape, np.float32), k), exact=True).kernels == kernels


@pytest.mark.parametrize(
    "x",
    [with_ties_and_special_values((4, 90), ml_dtypes.bfloat16), integers((4, 90), np.int64, -(2**63), 2**63)],
    ids=["bfloat16", "int64"],
)
def test_the_smallest_of_other_types(x):
    values, indices = audit(*top_k(x, 90, largest=0)).outputs
    wanted = np.argsort(x if x.dtype.kind == "i" else x.astype(np.float32), kind="stable")
    np.testing.assert_array_equal(indices, wanted)
    assert values.tobytes() == np.take_along_axis(x, wanted, 1).tobytes()


@pytest.mark.parametrize("shape", [(7,), (3, 171), (9000,)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_non_zero_finds_every_place_in_order(shape, share):
    x = np.random.default_rng(0).random(shape) < share
    np.testing.assert_array_equal(
        checked(*graph("y = NonZero(x)", x=x), allow_division=True).outputs[0], np.nonzero(x)
    )


@pytest.mark.parametrize(
    ("node", "second"),
    [
        ("GatherElements<axis = 1>(x, second)", integers((3, 9, 16), np.int32, -7, 7)),
        ("GatherND<batch_dims = 1>(x, second)", integers((3, 5, 1), np.int64, -7, 7)),
        ('Resize<mode = "cubic">(x, , , second)', np.array([3, 12, 11])),
    ],
    ids=["GatherElements", "GatherND", "Resize"],
)
def test_operators_that_end_in_gathers(node, second):
    checked(*graph(f"y = {node}", x=normal(3, 7, 16, dtype=np.float16), second=second))
