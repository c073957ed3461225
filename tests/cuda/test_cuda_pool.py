"""CUDA pooling agrees with the CPU provider in every regime, and uses memory and instructions well."""

import math
from typing import NamedTuple

import cuda_audit
import ml_dtypes
import numpy as np
import onnx
import pytest
import support

from gpu_ep import emulator, steps
from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.emulated import SM_COUNT, program_of
from gpu_ep.schedules import pool as schedules
from gpu_ep.schedules.context import Context
from gpu_ep.schedules.map import copy
from tercet.primitives import Pool, Window
from tercet.tensor import Tensor, order_of

TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


class Case(NamedTuple):
    op_type: str
    layout: str
    shape: tuple
    attributes: dict
    indices: bool = False

    def graph(self, x):
        """The model and its feeds. NHWC data is fed and returned as such, so only pooling is launched."""
        make, last = onnx.helper.make_node, [0, *range(2, x.ndim), 1]
        results = ["y", "i"][: 1 + self.indices]
        nodes = [make(self.op_type, ["x"], results, **self.attributes)]
        name = "x"
        if self.layout == "NHWC":
            name, x = "x_last", np.ascontiguousarray(x.transpose(last))
            nodes.insert(0, make("Transpose", [name], ["x"], perm=np.argsort(last).tolist()))
            nodes += [make("Transpose", [result], [f"{result}_last"], perm=last) for result in results]
            results = [f"{result}_last" for result in results]
        source = onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        outputs = [onnx.helper.make_empty_tensor_value_info(result) for result in results]
        graph = onnx.helper.make_graph(nodes, "pool", [source], outputs)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)]), {name: x}

    def check(self, x, outputs=None):
        proto, feeds = self.graph(x)
        outputs = outputs or support.run(proto, feeds, support.cuda(self.layout))
        for actual, expected in zip(outputs, support.run(proto, feeds), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            tolerance = 0 if "Max" in self.op_type else TOLERANCES[x.dtype.name]
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=str(self))

    def primitive(self, dtype):
        """For tensors too large to make. The windows must divide the input."""
        spatial, kind = self.shape[2:], "max" if "Max" in self.op_type else "average"
        ones, zeros = (1,) * len(spatial), (0,) * len(spatial)
        kernel, strides = (
            self.attributes.get("kernel_shape", spatial),
            self.attributes.get("strides", spatial),
        )
        pads = self.attributes.get("pads", zeros)[: len(spatial)]
        outputs = [(n + 2 * pad - k) // s + 1 for n, k, s, pad in zip(spatial, kernel, strides, pads)]
        order = order_of(self.layout, len(self.shape))
        x, y = (Tensor.empty((*self.shape[:2], *each), np.dtype(dtype), order) for each in (spatial, outputs))
        return Pool("pool", kind, self.layout, Window(kernel, strides, ones, pads, pads), x, y)


def window(kernel, stride=1, pad=0, rank=2, **others):
    return {
        "kernel_shape": (kernel,) * rank,
        "strides": (stride,) * rank,
        "pads": (pad,) * 2 * rank,
        **others,
    }


def awkward(shape, dtype, seed=0):
    """Few distinct values, so that ties are common, and now and then an infinity or a NaN."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).min + 256, shape).astype(dtype)
    rare = min(0.01, 3 / math.prod(shape[1:]))
    values = rng.integers(-6, 6, shape) / 4
    return np.where(rng.random(shape) < rare, rng.choice([np.nan, -np.inf], shape), values).astype(dtype)


@pytest.fixture
def small_gpu(monkeypatch):
    """Schedules for one SM, which treat the tensors that the emulator can afford as large ones."""
    schedule = schedules.schedule
    monkeypatch.setattr(schedules, "schedule", lambda pool, context: schedule(pool, Context(sm_count=1)))


@pytest.fixture
def unaligned(monkeypatch):
    """Moves every tensor of a pool into a view that starts an odd number of elements into its buffer."""
    schedule = schedules.schedule

    def moved(pool, context):
        def shifted(tensor):
            offset = 3 if tensor is pool.x else 1
            return Tensor.empty((tensor.size + offset,), tensor.dtype).view(
                tensor.shape, tensor.strides, offset
            )

        inner = pool.with_tensors(shifted)
        back = [step for pair in zip(inner.writes(), pool.writes()) for step in copy(*pair, context)]
        return [*copy(pool.x, inner.x, context), *schedule(inner, context), *back]

    monkeypatch.setattr(schedules, "schedule", moved)


# A case, its kernels, and the most instructions for each byte read or written in float32 and float16.
REGIMES = {
    "channel packs": (Case("MaxPool", "NHWC", (2, 32, 40, 48), window(3, 2, 1)), ["direct"], 1.5, 1.5),
    "channel packs, average": (
        Case("AveragePool", "NHWC", (1, 32, 24, 24), window(3, 1, 1)),
        ["direct"],
        3,
        7,
    ),
    "few channels": (Case("MaxPool", "NHWC", (1, 3, 99, 131), window(3, 2, 1)), ["tiled"], 5, 8),
    "packed rows": (Case("MaxPool", "NCHW", (1, 8, 48, 96), window(3, 2, 1)), ["packed"], 3, 3.5),
    "odd rows": (Case("MaxPool", "NCHW", (1, 8, 111, 111), window(3, 2)), ["tiled"], 5, 7),
    "small planes": (Case("MaxPool", "NCHW", (2, 150, 13, 13), window(3, 1, 1)), ["tiled"], 5, 8),
    "large window": (Case("MaxPool", "NHWC", (1, 64, 24, 24), window(9, 1, 4)), ["direct"] * 2, 4, 4),
    "large window, planes": (Case("MaxPool", "NCHW", (1, 16, 40, 40), window(9, 1, 4)), ["packed"], 9, 9),
    "global, tiny planes": (Case("GlobalAveragePool", "NCHW", (2, 512, 7, 7), {}), ["rows"], 4, 5.5),
    "global, planes": (Case("GlobalAveragePool", "NCHW", (2, 64, 24, 24), {}), ["rows"], 2, 4),
    "global, channels": (Case("GlobalAveragePool", "NHWC", (8, 1024, 7, 7), {}), ["columns"], 2, 4),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("regime", REGIMES)
def test_a_regime_fills_its_sectors_in_few_instructions(regime, dtype, small_gpu):
    case, kernels, *budgets = REGIMES[regime]
    x = support.normal(*case.shape, dtype=dtype)
    audit = cuda_audit.audit(*case.graph(x), case.layout)
    case.check(x, audit.outputs)
    assert audit.kernels == kernels
    for launch in audit.launches:
        assert min(launch.stats.loads.sector_use, launch.stats.stores.sector_use) >= 0.9
    written = audit.outputs[0].nbytes
    assert audit.instructions_per_output_byte * written / (written + x.nbytes) <= budgets[dtype == "float16"]


@pytest.mark.parametrize("layout", support.LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 3, 1080, 1920), window(3, 2, 1)),
        ((1, 1, 2001, 2001), window(3, 1, 1)),
        ((1, 2, 4_000_001), window(4, 4, rank=1)),
        ((1, 64, 128, 128), window(13, 1, 6)),
        ((1, 2, 65, 129, 129), window(3, 2, 1, rank=3)),
        ((1, 3, 1080, 1920), {}),
        ((1, 64, 256, 256), {}),
        ((64, 2048, 7, 7), {}),
    ],
)
def test_a_large_input_fills_the_gpu(shape, attributes, layout):
    for dtype in ("float32", "float16"):
        pool = Case("AveragePool", layout, shape, attributes).primitive(dtype)
        first, *_ = schedules.schedule(pool, Context(SM_COUNT))
        assert math.prod(first.grid) >= SM_COUNT


def random_case(rng):
    rank, op_type = rng.integers(1, 4), rng.choice(["MaxPool", "MaxPool", "AveragePool", "LpPool"])
    kernel, strides, dilations = (rng.integers(1, limit, rank) for limit in (7 - rank, 4, 3))
    reach = (kernel - 1) * dilations + 1
    spatial = reach + rng.integers(0, (3000, 90, 20)[rank - 1], rank)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": rng.integers(0, np.tile(reach, 2) + 1).tolist(),
        "ceil_mode": int(rng.integers(2)),
    }
    option = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op_type]
    attributes[option] = int(rng.integers(2) + rng.integers(1, 3) * (option == "p"))
    shape = (int(rng.integers(1, 3)), int(rng.choice([1, 3, 5, 16])), *spatial.tolist())
    indices = op_type == "MaxPool" and bool(rng.integers(2))
    return Case(str(op_type), str(rng.choice(support.LAYOUTS)), shape, attributes, indices)


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_matches_the_cpu(seed, small_gpu):
    rng = np.random.default_rng(seed)
    case = random_case(rng)
    types = ["float32", "float16", ml_dtypes.bfloat16, "float64"] + ["int8", "uint8"] * (
        "Max" in case.op_type
    )
    case.check(awkward(case.shape, types[rng.integers(len(types))], seed))


EDGES = {
    "padding alone, in registers": (
        Case("AveragePool", "NCHW", (2, 3, 5, 16), window(2, 2) | {"pads": (3, 1, 3, 0)}),
        "float32",
    ),
    "a dilated row, in registers": (
        Case("AveragePool", "NCHW", (2, 3, 80), window(3, 1, 3, 1, dilations=(3,))),
        "float16",
    ),
    "indices of channel packs": (
        Case("MaxPool", "NHWC", (2, 16, 7, 9), window(2, 1, 2, storage_order=1), True),
        "float32",
    ),
    "a long window": (Case("AveragePool", "NCHW", (1, 2, 900), window(70, 9, 30, 1, ceil_mode=1)), "float32"),
    "a window beyond shared memory": (Case("MaxPool", "NCHW", (1, 2, 75, 75), window(75), True), "float32"),
    "a separated norm": (Case("LpPool", "NHWC", (1, 16, 12, 12), window(7, 2, 3, p=3)), "float16"),
    "many odd channels": (Case("MaxPool", "NHWC", (1, 389, 5, 5), window(2, 1, 1)), "int8"),
    "three channels in two stages": (Case("GlobalAveragePool", "NHWC", (1, 3, 64, 64), {}), "float32"),
    "odd planes in two stages": (Case("GlobalMaxPool", "NCHW", (1, 1, 251, 251), {}), ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("edge", EDGES)
def test_an_edge_case_matches_the_cpu(edge):
    case, dtype = EDGES[edge]
    case.check(
        support.normal(*case.shape).astype(dtype) if "Global" in case.op_type else awkward(case.shape, dtype)
    )


@pytest.mark.parametrize("regime", ["channel packs", "odd rows", "global, tiny planes", "global, channels"])
def test_views_may_start_at_any_element(regime, small_gpu, unaligned):
    case = REGIMES[regime][0]
    case.check(awkward(case.shape, "float16"))


@pytest.mark.parametrize("layout", support.LAYOUTS)
def test_a_long_sum_stays_accurate(layout):
    case = Case("GlobalAveragePool", layout, (1, 4, 1 << 18), {})
    x = support.normal(*case.shape) + 1000
    (y,) = support.run(*case.graph(x), support.cuda(layout))
    np.testing.assert_allclose(y.ravel(), x.mean(axis=2, dtype=np.float64).ravel(), rtol=3e-7)


@pytest.mark.parametrize(
    "regime", ["channel packs", "packed rows", "odd rows", "global, planes", "global, channels"]
)
def test_the_last_image_past_two_billion_elements_is_right(regime):
    case = REGIMES[regime][0]
    image, tail = math.prod(case.shape[1:]), case._replace(shape=(4, *case.shape[1:]))
    images = ((1 << 31) // image + 64) // 4 * 4
    pool = case._replace(shape=(images, *case.shape[1:])).primitive("float16")
    (launch,) = schedules.schedule(pool, Context(SM_COUNT))
    assert launch.index_bits == 64
    kernel, memory = compile_launch(launch), emulator.Memory()
    cuda_audit.check_kernel(kernel, math.prod(launch.block))

    proto, feeds = tail.graph(support.normal(*tail.shape, dtype=np.float16))
    (x,), (expected,) = feeds.values(), support.run(proto, feeds)
    starts = {tensor.buffer: memory.allocate(tensor.buffer.nbytes) for tensor in (pool.x, pool.y)}
    x_end, y_end = (starts[tensor.buffer] + tensor.buffer.nbytes for tensor in (pool.x, pool.y))
    memory.write(x_end - x.nbytes, x)
    arguments = pack_arguments(launch, lambda tensor: starts[tensor.buffer] + tensor.byte_offset)
    (blocks,) = launch.grid
    last = range(blocks - steps.ceil_div(blocks, images) - 1, blocks)
    emulator.launch(program_of(kernel), memory, launch.grid, launch.block, arguments, blocks=last)
    actual = memory.read(y_end - expected[-1].nbytes, expected[-1].nbytes).view(np.float16)
    np.testing.assert_allclose(actual, expected[-1].ravel(), atol=TOLERANCES["float16"])


def test_wide_indices_give_the_same_results(monkeypatch):
    monkeypatch.setattr(steps, "NARROW_LIMIT", 0)
    case = Case("MaxPool", "NCHW", (1, 2, 9, 700), window(2, 1, 1), True)
    case.check(awkward(case.shape, "float32"))
