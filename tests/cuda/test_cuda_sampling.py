"""The regimes of GridSample and RoiAlign. The parity matrix has the types and attributes."""

import math
from typing import NamedTuple

import cuda_regimes
import numpy as np
import pytest
import support

import tercet
from gpu_ep import steps
from gpu_ep.devices.emulated import SM_COUNT
from gpu_ep.schedules import roi_align
from tercet import dtypes
from tercet.primitives import GridSample, RoiAlign
from tercet.tensor import Tensor, order_of


class Regime(NamedTuple):
    op_type: str
    shape: tuple
    # The output's spatial extents.
    extents: tuple
    attributes: dict
    # For each byte of the output, in NCHW and in NHWC.
    instructions: tuple
    dtype: str = "float32"

    def graph(self, layout, seed=0, unaligned=False):
        random, attributes = np.random.default_rng(seed), self.attributes
        x = random.standard_normal(self.shape).astype(self.dtype)
        if self.op_type == "GridSample":
            others = [
                random.uniform(-1.2, 1.2, (self.shape[0], *self.extents, x.ndim - 2)).astype(np.float32)
            ]
        else:
            corners = np.sort(random.uniform(-0.1, 1.1, (16, 2, 2)), axis=1) * self.shape[:1:-1]
            others = [corners.reshape(-1, 4).astype(self.dtype), random.integers(0, self.shape[0], 16)]
            attributes = {"output_height": self.extents[0], "output_width": self.extents[1], **attributes}
        return cuda_regimes.graph(self.op_type, [x, *others], layout, unaligned=unaligned, **attributes)

    def check(self, layout, seed=0, unaligned=False):
        return cuda_regimes.check(*self.graph(layout, seed, unaligned), layout)


CUBIC = {"mode": "cubic", "padding_mode": "reflection"}
REGIMES = {
    "grid, many channels": Regime("GridSample", (2, 64, 9, 11), (16, 24), {}, (22, 9)),
    "grid, float16": Regime("GridSample", (2, 64, 9, 11), (16, 24), {}, (47, 18), "float16"),
    "grid, three channels": Regime(
        "GridSample", (2, 3, 9, 11), (16, 24), {"padding_mode": "border"}, (25, 34)
    ),
    "grid, one channel": Regime("GridSample", (40, 1, 9, 11), (9, 9), {"align_corners": 1}, (55, 55)),
    "grid, nearest": Regime("GridSample", (2, 19, 9, 11), (16, 24), {"mode": "nearest"}, (15, 23)),
    "grid, cubic": Regime("GridSample", (2, 3, 9, 11), (16, 24), CUBIC, (66, 72)),
    "grid, volume": Regime("GridSample", (2, 4, 5, 6, 7), (4, 8, 12), {}, (38, 28)),
    "boxes, ratio 2": Regime("RoiAlign", (2, 32, 20, 24), (7, 7), {"sampling_ratio": 2}, (54, 28)),
    "boxes, adaptive": Regime("RoiAlign", (2, 32, 20, 24), (7, 7), {}, (46, 28)),
    "boxes, max": Regime("RoiAlign", (2, 32, 20, 24), (7, 7), {"sampling_ratio": 2, "mode": "max"}, (56, 32)),
    "boxes, three channels": Regime("RoiAlign", (2, 3, 20, 24), (8, 12), {"sampling_ratio": 1}, (25, 25)),
}


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize("name", REGIMES)
def test_a_regime_is_right_and_fills_its_sectors(name, layout):
    regime = REGIMES[name]
    audit, other = regime.check(layout), regime.check(layout, seed=1)
    (launch,) = audit.launches
    accesses = cuda_regimes.fixed_accesses(audit, other)
    assert min(traffic.sector_use for _, traffic in accesses) >= 0.9
    assert launch.stats.stores.sector_use >= 0.9
    assert audit.instructions_per_output_byte <= regime.instructions[layout == "NHWC"]


@pytest.mark.parametrize("name", ["grid, many channels", "boxes, ratio 2"])
def test_unaligned_views_are_read_without_packs(name):
    (launch,) = REGIMES[name].check("NHWC", unaligned=True).launches
    assert dict(launch.kernel.kernel.structure)["lanes"] == 1


def test_a_thread_takes_more_planes_when_the_gpu_is_full(monkeypatch):
    monkeypatch.setattr(roi_align, "BLOCKS_PER_SM", 0)
    (launch,) = REGIMES["boxes, ratio 2"]._replace(shape=(2, 64, 20, 24)).check("NCHW").launches
    assert dict(launch.kernel.kernel.structure)["lanes"] == roi_align.MANY_PLANES
    assert launch.stats.stores.sector_use >= 0.9


@pytest.mark.parametrize("layout", support.LAYOUTS)
def test_the_largest_table_of_taps_fits_without_spills(layout, monkeypatch):
    monkeypatch.setattr(steps, "NARROW_LIMIT", 0)
    regime = Regime("GridSample", (2, 6, 4, 5, 6), (3, 4, 5), {"mode": "cubic"}, (), "float64")
    assert regime.check(layout).kernels == ["sample"]


@pytest.mark.parametrize(("padding", "align_corners"), [("zeros", 0), ("reflection", 1)])
def test_nearest_breaks_near_ties_as_the_cpu_does(padding, align_corners):
    size = 301
    halves = np.arange(-2 * size, 3 * size) + 0.5
    ties = (2 * halves / (size - 1) if align_corners else (2 * halves + 1) / size) - 1
    ties = ties.astype(np.float32)
    near = np.stack([np.nextafter(ties, -9), ties, np.nextafter(ties, 9)])
    arrays = [support.normal(1, 1, 1, size), np.stack([near, 0 * near], axis=-1)[None]]
    attributes = {"mode": "nearest", "padding_mode": padding, "align_corners": align_corners}
    audit = cuda_regimes.check(*cuda_regimes.graph("GridSample", arrays, **attributes), exact=True)
    # The assembler may fuse a product that names no rounding, and the emulator would not show it.
    assert "mul.rn.f32" in audit.launches[0].kernel.ptx


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize("bad", [2, -1, 1 << 32])
def test_a_bad_batch_index_is_reported(bad, layout):
    model, feeds = REGIMES["boxes, ratio 2"].graph(layout)
    feeds["input2"][5] = bad
    with pytest.raises(tercet.Error, match=f"index {bad} is out of range for a batch of 2"):
        support.run(model, feeds, support.cuda(layout))


def primitive_of(op_type, layout, shape, count, extents):
    x, y = (
        Tensor.empty(s, dtypes.FLOAT32, order_of(layout, 4)) for s in (shape, (count, shape[1], *extents))
    )
    if op_type == "GridSample":
        return GridSample(
            "", "linear", "zeros", False, layout, x, Tensor.empty((count, *extents, 2), x.dtype), y
        )
    rois, batch = Tensor.empty((count, 4), x.dtype), Tensor.empty((count,), dtypes.INT64)
    return RoiAlign("", "avg", layout, True, 2, 1.0, x, rois, batch, y)


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize("op_type", ["GridSample", "RoiAlign"])
@pytest.mark.parametrize("output", [(1, 3, 300, 400), (1, 512, 24, 24), (3000, 1, 7, 7)])
def test_a_large_output_fills_the_gpu(output, op_type, layout):
    count, channels, *extents = output
    (launch,) = cuda_regimes.steps_of(
        primitive_of(op_type, layout, (count, channels, 50, 50), count, extents)
    )
    assert launch.grid[0] >= SM_COUNT


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize("op_type", ["GridSample", "RoiAlign"])
def test_the_last_image_past_two_billion_elements_is_right(op_type, layout):
    image, extents = (4, 16, 16), (16, 16)
    count = (1 << 31) // math.prod(image) + 2
    primitive = primitive_of(op_type, layout, (count, *image), count, extents)
    x, attributes = support.normal(1, *image), {}
    if op_type == "GridSample":
        others = [support.normal(1, *extents, 2).clip(-0.9, 0.9)]
        tails = {primitive.grid: others[0]}
    else:
        others = [np.array([[1, 2, 14, 13]], np.float32), np.zeros(1, np.int64)]
        tails = {primitive.rois: others[0], primitive.batch: np.array([count - 1])}
        attributes = {"output_height": 16, "output_width": 16, "sampling_ratio": 2}
    model, feeds = cuda_regimes.graph(op_type, [x, *others], layout, **attributes)
    (expected,), (launch,) = support.run(model, feeds), cuda_regimes.steps_of(primitive)
    tails[primitive.x] = feeds["input0"]
    actual = cuda_regimes.run_last_blocks(launch, 1, tails, primitive.y, expected.size)
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-5)
