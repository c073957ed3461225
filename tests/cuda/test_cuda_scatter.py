"""The regimes of scatter. The parity matrix has the types and attributes."""

from typing import NamedTuple

import cuda_regimes
import numpy as np
import pytest
import support

import tercet
from gpu_ep import steps
from gpu_ep.devices.emulated import SM_COUNT
from gpu_ep.schedules import scatter_positions, scatter_sorted
from tercet import dtypes
from tercet.primitives import IndexedAxis, Scatter
from tercet.tensor import Tensor

SORT = ["count", "scan", "place"]
DETERMINISTIC = {"use_deterministic_compute": True}
UNIQUE = {"provider_options": {"assume_unique_indices": True}}


def whole_numbers(random, shape, dtype="float32"):
    """Their sums are exact in any order."""
    return random.integers(-4, 5, shape).astype(dtype)


def rows(random, count, shape, distinct=False):
    chosen = random.permutation(shape[0])[:count] if distinct else (shape[0] * random.random(count) ** 3)
    indices = chosen.astype(np.int64) - shape[0] * random.integers(0, 2, count)
    return "ScatterND", [
        whole_numbers(random, shape),
        indices[:, None],
        whole_numbers(random, (count, *shape[1:])),
    ]


def elements(random, written, shape, axis):
    indices = random.integers(-shape[axis], shape[axis], written)
    return "ScatterElements", [whole_numbers(random, shape), indices, whole_numbers(random, written)]


def unpooling(random, shape, repeats=0):
    n, c, h, w = np.indices(shape, sparse=True)
    down, along = 2 * h + random.integers(0, 2, shape), 2 * w + random.integers(0, 2, shape)
    indices = ((n * shape[1] + c) * 2 * shape[2] + down) * 2 * shape[3] + along
    indices.flat[random.integers(0, indices.size, repeats)] = indices.flat[:repeats]
    return "MaxUnpool", [random.standard_normal(shape, np.float32), indices]


def cache(random, shape, length):
    update = whole_numbers(random, (*shape[:2], length, shape[3]))
    return "TensorScatter", [
        whole_numbers(random, shape),
        update,
        random.integers(0, shape[2] - length, shape[0]),
    ]


class Regime(NamedTuple):
    make: object
    arguments: tuple
    attributes: dict
    kernels: list
    # Of the scatter's own kernels, for each byte of the updates.
    instructions: float
    options: dict = {}  # noqa: RUF012

    def graph(self, layout, seed=0):
        op_type, arrays = self.make(np.random.default_rng(seed), *self.arguments)
        images = [number for number, array in enumerate(arrays) if array.ndim == arrays[0].ndim]
        return cuda_regimes.graph(op_type, arrays, layout, images, **self.attributes)

    def check(self, layout, seed=0):
        return cuda_regimes.check(*self.graph(layout, seed), layout, exact=True, **self.options)


ADD, MAX = {"reduction": "add"}, {"reduction": "max"}
POOLED = {"kernel_shape": (2, 2), "strides": (2, 2)}
REGIMES = {
    "unique slices": Regime(rows, (256, (300, 8, 4, 2), True), {}, ["write"], 4, UNIQUE),
    "cache": Regime(cache, ((4, 4, 24, 16), 16), {}, ["write"], 4.5),
    "walk": Regime(elements, ((8, 8, 8, 16), (5, 8, 8, 16), 0), {}, ["write"], 14),
    "elected slices": Regime(rows, (1024, (300, 8, 4, 2)), {}, ["elect", "write"], 5),
    "elected slices, sparse": Regime(rows, (1024, (9000, 8, 2, 2)), {}, ["elect", "elect", "write"], 5.5),
    "elected elements": Regime(
        elements, ((2, 4, 8, 128), (2, 4, 8, 50), 3), {"axis": 3}, ["elect", "write"], 36
    ),
    "hopefully distinct": Regime(
        unpooling, ((2, 16, 64, 64),), POOLED, ["write_first", "elect", "elect", "write"], 27
    ),
    "atomic slices": Regime(rows, (256, (300, 8, 4, 2)), ADD, ["accumulate"], 18),
    "atomic elements": Regime(
        elements, ((2, 8, 8, 128), (2, 8, 8, 50), 3), {"axis": 3, **MAX}, ["accumulate"], 28
    ),
    "contended": Regime(rows, (8192, (4, 2, 2, 1)), ADD, ["accumulate", "accumulate"], 18),
    "sorted slices": Regime(
        rows, (2048, (200, 8, 2, 2)), ADD, ["list_entries", *SORT, *["fold"] * 4], 11, DETERMINISTIC
    ),
}


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize("name", REGIMES)
def test_a_regime_is_right_and_fills_its_sectors(name, layout):
    regime = REGIMES[name]
    audit, other = regime.check(layout), regime.check(layout, seed=1)
    assert audit.kernels == regime.kernels
    accesses = cuda_regimes.fixed_accesses(audit, other)
    _, arrays = regime.make(np.random.default_rng(0), *regime.arguments)
    updates = next(array for array in reversed(arrays) if array.dtype == np.float32)
    instructions = sum(launch.stats.thread_instructions for launch in audit.launches) / updates.nbytes
    assert min(traffic.sector_use for kernel, traffic in accesses if kernel != "fold") >= 0.9
    if "fold" in audit.kernels:
        # A warp handles only a few entries of the list at once, so it takes a block to fill their sectors.
        assert audit.launches[audit.kernels.index("fold")].stats.block_sector_use >= 0.9
    assert instructions <= regime.instructions


@pytest.mark.parametrize("layout", support.LAYOUTS)
def test_the_last_duplicate_wins_when_the_hope_of_distinct_indices_fails(layout):
    regime = REGIMES["hopefully distinct"]
    audit = regime._replace(arguments=(*regime.arguments, 500)).check(layout)
    assert audit.kernels == regime.kernels


@pytest.mark.parametrize(
    "name", ["walk", "elected slices, sparse", "hopefully distinct", "contended", "sorted slices"]
)
def test_wide_indices_give_the_same_results(name, monkeypatch):
    for module in (steps, scatter_positions):
        monkeypatch.setattr(module, "NARROW_LIMIT", 0)
    assert REGIMES[name].check("NHWC").kernels == REGIMES[name].kernels


@pytest.mark.parametrize(
    "name", ["unique slices", "walk", "elected slices, sparse", "contended", "sorted slices"]
)
@pytest.mark.parametrize("bad", [1 << 32, -(1 << 40)])
def test_a_bad_index_is_reported_and_writes_nothing_outside(name, bad):
    regime = REGIMES[name]
    model, feeds = regime.graph("NCHW")
    feeds["input1"].flat[7] = bad
    with pytest.raises(tercet.Error, match=f"index {bad} is out of range"):
        cuda_regimes.check(model, feeds, **regime.options)


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        ("add", "int64"),
        ("add", "int8"),
        ("mul", "int16"),
        ("min", "uint64"),
        ("min", "float64"),
        ("max", "float32"),
        ("max", "float16"),
    ],
)
def test_no_update_is_lost_from_runs_of_one_index(reduction, dtype):
    random = np.random.default_rng(0)
    indices = np.repeat(random.integers(0, 33, 400), random.integers(1, 40, 400)).astype(np.int32)
    data, updates = (random.integers(-999, 999, count).astype(dtype) for count in (33, indices.size))
    if reduction == "mul":
        updates = random.choice([1, -1, 2], indices.size, p=[0.5, 0.49, 0.01]).astype(dtype)
    if data.dtype.kind == "f":
        data[:2], updates[::1500], updates[700::1500] = (np.nan, -np.nan), np.nan, -np.nan
    model, feeds = cuda_regimes.graph("ScatterElements", [data, indices, updates], reduction=reduction)
    assert cuda_regimes.check(model, feeds, exact=True).kernels == ["accumulate"] * 2


def test_long_chunks_total_as_short_ones_do(monkeypatch):
    monkeypatch.setattr(scatter_sorted, "THREADS_PER_SM", 0)
    assert REGIMES["sorted slices"].check("NCHW").kernels.count("fold") == 3


def test_a_few_bytes_are_reduced_without_widening_all_the_data():
    random = np.random.default_rng(0)
    data, updates = (random.integers(0, 256, count, np.uint8) for count in (4001, 100))
    arrays = [data, random.integers(-9, 0, 100), updates]
    assert "fold" in cuda_regimes.check(*cuda_regimes.graph("ScatterElements", arrays, **ADD)).kernels


def test_sums_keep_subnormals():
    tiny = np.float32(2.0**-140)
    data, updates = np.array([0, tiny, 2.0**-120], np.float32), np.full(64, tiny)
    updates[-2:] = tiny - data[2], 0
    arrays = [data, np.array([0] * 62 + [2, 1]), updates]
    audit = cuda_regimes.check(*cuda_regimes.graph("ScatterElements", arrays, **ADD), exact=True)
    np.testing.assert_array_equal(audit.outputs[0], [62 * tiny, tiny, tiny])


@pytest.mark.parametrize(("reduction", "dtype"), [("add", "float32"), ("mul", "complex64")])
def test_an_ordered_reduction_of_skewed_elements_uses_no_atomics(reduction, dtype):
    random = np.random.default_rng(0)
    indices = (700 * random.random((3, 23000)) ** 6).astype(np.int64)
    factors = random.choice([1, -1, 1j] if reduction == "mul" else [1, 2, -5], indices.shape).astype(dtype)
    arrays = [whole_numbers(random, (3, 700), dtype), indices, factors]
    model, feeds = cuda_regimes.graph("ScatterElements", arrays, axis=1, reduction=reduction)
    audit = cuda_regimes.check(model, feeds, exact=True, **DETERMINISTIC)
    assert audit.kernels == ["list_entries", *SORT, *SORT, *["fold"] * 6]
    assert not any(launch.stats.atomics.requests for launch in audit.launches)


def row_scatter(reduction, count, extent, width, dtype=dtypes.FLOAT32, **others):
    y, indices = Tensor.empty((extent, width), dtype), Tensor.empty((count,), dtypes.INT64)
    spread, places = indices.view((count, width, 1), (1, 0, 0)), y.view((count, width), (0, 1))
    updates = Tensor.empty((count, width), dtype)
    return Scatter("", reduction, (IndexedAxis(extent, width),), spread, updates, places, **others)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(
    "shape", [(1 << 20, 1 << 21, 1), (50000, 9000, 64), (1 << 21, 3, 4), (8, 5, 1 << 20)]
)
def test_a_large_scatter_fills_the_gpu(shape, reduction, deterministic):
    scatter = row_scatter(reduction, *shape)
    launches = [
        s for s in cuda_regimes.steps_of(scatter, deterministic=deterministic) if isinstance(s, steps.Launch)
    ]
    readers = [launch for launch in launches if scatter.updates in launch.tensors]
    assert readers[-1].grid[0] >= SM_COUNT


def test_rows_past_two_billion_elements_arrive():
    count, width = (1 << 21) + 8, 1024
    scatter = row_scatter("none", count, count, width, dtypes.UINT8, unique=True)
    (launch,) = cuda_regimes.steps_of(scatter)
    updates = np.random.default_rng(0).integers(0, 256, (8, width), np.uint8)
    tails = {scatter.updates: updates, scatter.indices: -1 - np.arange(8)}
    actual = cuda_regimes.run_last_blocks(launch, 1, tails, scatter.y, updates.size)
    np.testing.assert_array_equal(actual, updates[::-1].ravel())
