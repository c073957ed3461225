"""Pools and scatters take in the maps beside them, so no tensor lies between the two."""

import numpy as np
import pytest
import support
from cuda_audit import audit
from fusion_support import assert_matches_cpu, graph, names_of, scheduled
from support import normal

OVERLAPPING = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"
TO_NCHW, TO_NHWC = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
# A graph, its input, and the kernels that it takes.
POOLS = {
    "rows": (
        f"a = Relu(x) p = MaxPool<{OVERLAPPING}>(a) y = Cast<to=10>(p)",
        normal(1, 2, 8, 16),
        ["packed"],
    ),
    # The padding must count as 0, and not as sigmoid(0).
    "tiles": (
        f"a = Sigmoid(x) p = AveragePool<{OVERLAPPING}, count_include_pad=1>(a) y = Neg(p)",
        normal(2, 3, 7, 9),
        ["tiled"],
    ),
    "channels": (
        f"t = {TO_NCHW}(x) a = HardSwish(t) p = MaxPool<{OVERLAPPING}>(a) c = Cast<to=1>(p) y = {TO_NHWC}(c)",
        normal(2, 5, 6, 16, dtype=np.float16),
        ["direct"],
    ),
    "clip and threshold": (
        "a = Clip(x, low, high) p = MaxPool<kernel_shape=[2], strides=[2]>(a) y = Greater(p, low)",
        normal(2, 3, 16),
        ["packed"],
    ),
    "two passes": (
        f"t = {TO_NCHW}(x) a = Neg(t) p = AveragePool<kernel_shape=[6,6]>(a) e = Exp(p) y = {TO_NHWC}(e)",
        normal(1, 7, 8, 8),
        ["direct", "direct"],
    ),
}


@pytest.mark.parametrize("case", POOLS)
def test_a_pool_takes_in_its_activations_and_casts(case):
    body, x, kernels = POOLS[case]
    x.flat[5] = np.nan
    proto = graph(body, {"x": x}, low=np.float32(-0.5), high=np.float32(1))
    assert audit(proto, {"x": x}).kernels == kernels
    assert_matches_cpu(proto, {"x": x})


@pytest.mark.parametrize("shape", [(2, 8, 5, 5), (1, 2, 300, 300)])
def test_a_global_pool_takes_in_its_activations_once(shape):
    feeds = {"x": normal(*shape)}
    proto = graph("a = Sigmoid(x) p = GlobalAveragePool(a) y = Exp(p)", feeds)
    assert not [name for name in names_of(scheduled(proto, feeds)) if name.startswith("map")]
    assert_matches_cpu(proto, feeds)


def test_indices_are_those_of_the_activated_input():
    feeds = {"x": normal(1, 2, 6, 6)}
    proto = graph("a = Relu(x) y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)", feeds, "y, i")
    assert len(scheduled(proto, feeds)) == 1
    np.testing.assert_array_equal(assert_matches_cpu(proto, feeds)[1], support.run(proto, feeds)[1])


def test_an_activation_that_is_also_an_output_is_kept():
    feeds = {"x": normal(1, 2, 8, 16)}
    assert_matches_cpu(graph(f"a = Relu(x) y = MaxPool<{OVERLAPPING}>(a)", feeds, "y, a"), feeds)


@pytest.mark.parametrize(
    ("reduction", "dtype", "deterministic"),
    [
        ("none", np.float16, False),
        ("add", np.float32, False),
        ("add", np.float32, True),
        ("max", np.float32, False),
    ],
)
def test_a_scatter_computes_its_updates(reduction, dtype, deterministic):
    indices = np.random.default_rng(0).integers(0, 9, (40, 1))
    shapes = {"data": (9, 8), "messages": (40, 8), "weights": (40, 1)}
    feeds = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()} | {"indices": indices}
    body = f'm = Mul(messages, weights) u = Relu(m) y = ScatterND<reduction="{reduction}">(data, indices, u)'
    proto, options = graph(body, feeds), {"use_deterministic_compute": deterministic}
    launches = audit(proto, feeds, **options).launches
    formulas = [dict(launch.kernel.kernel.structure).get("formula") for launch in launches]
    # The only map left copies the data.
    assert [formula.steps[-1].op for formula in formulas if formula] == ["input"]
    assert_matches_cpu(proto, feeds, session_options=options)


def test_updates_may_be_a_transposed_part_of_a_map_of_the_data_itself():
    feeds = {"data": normal(6, 6), "indices": np.random.default_rng(0).integers(0, 6, (4, 6))}
    body = """d = Neg(data) e = Exp(d) t = Transpose(e) u = Slice(t, start, end)
        y = ScatterElements(d, indices, u)"""
    assert_matches_cpu(graph(body, feeds, start=np.array([1]), end=np.array([5])), feeds)
