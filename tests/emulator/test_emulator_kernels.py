"""Kernels compiled by Numba, checked against NumPy."""

import math

import numpy as np
import pytest
from emulator_harness import compiled, run

from gpu_ep.emulator import RaceError

cuda = pytest.importorskip("numba.cuda")

TILE = 16
WEIGHTS = np.float32([1, 2, 4, 8])


def library_functions(x, y, n):
    i = cuda.grid(1)
    if i < n:
        v = x[i]
        y[i] = math.exp(v)
        y[i + n] = math.log(v)
        y[i + 2 * n] = math.tanh(v)
        y[i + 3 * n] = math.pow(v, x[0])
        y[i + 4 * n] = math.sin(v)
        y[i + 5 * n] = math.erf(v)
        y[i + 6 * n] = math.sqrt(v)
        y[i + 7 * n] = math.atan(v)
        y[i + 8 * n] = math.fmod(v, x[0])


@pytest.mark.parametrize("cc", [(8, 0), (9, 0)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice_is_accurate(dtype, cc):
    special = [2.5, 0, np.inf, -np.inf, np.nan, 1e-40, 1e10, 1e30]
    x = np.concatenate([special, np.random.default_rng(0).normal(0, 5, 292)]).astype(dtype)
    y = np.zeros((9, x.size), dtype)
    run(compiled(library_functions, f"{dtype}* {dtype}* int32", cc), 3, 128, x, y, np.int32(x.size))
    v = x.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = [np.exp(v), np.log(v), np.tanh(v), np.power(v, 2.5), np.sin(v), np.vectorize(math.erf)(v)]
        expected = np.array([*expected, np.sqrt(v), np.arctan(v), np.fmod(v, 2.5)]).astype(dtype)
    np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def max_pool(x, y, height, width):
    column, row = cuda.grid(2)
    if row < height and column < width:
        best = x[row * width + column]
        for r in range(max(row - 1, 0), min(row + 2, height)):
            for c in range(max(column - 1, 0), min(column + 2, width)):
                best = max(best, x[r * width + c])
        y[row * width + column] = best


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float32"])
def test_pooling_over_several_batches(dtype):
    x = np.random.default_rng(0).integers(-100, 100, (190, 210)).astype(dtype)
    y = np.zeros_like(x)
    program = compiled(max_pool, f"{dtype}* {dtype}* int32 int32")
    run(program, (7, 24), (32, 8), x, y, np.int32(190), np.int32(210))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "edge"), (3, 3))
    np.testing.assert_array_equal(y, windows.max((2, 3)))
    assert "ld" in {instruction.name for instruction in program.loop_instructions()}


def transpose(x, y, n, synchronise):
    tile = cuda.shared.array((TILE, TILE), np.float32)
    tx, ty, bx, by = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * TILE, cuda.blockIdx.y * TILE
    tile[ty, tx] = x[(by + ty) * n + bx + tx]
    if synchronise:
        cuda.syncthreads()
    y[(bx + ty) * n + by + tx] = tile[tx, ty]


def test_tiled_transpose_needs_its_barrier():
    x = np.arange(48 * 48, dtype=np.float32).reshape(48, 48)
    y = np.zeros_like(x)
    program = compiled(transpose, "float32* float32* int32 uint8")
    stats = run(program, (3, 3), (TILE, TILE), x, y, np.int32(48), np.uint8(1), count=True)
    np.testing.assert_array_equal(y, x.T)
    assert stats.sector_use == 1
    with pytest.raises(RaceError, match=r"kernel test_emulator_kernels\.transpose, .* shared array"):
        run(program, (3, 3), (TILE, TILE), x, y, np.int32(48), np.uint8(0))


def total(x, out):
    partial = cuda.shared.array(0, np.int64)
    t = cuda.threadIdx.x
    partial[t] = x[cuda.grid(1)]
    half = cuda.blockDim.x // 2
    while half > 0:
        cuda.syncthreads()
        if t < half:
            partial[t] += partial[t + half]
        half //= 2
    if t == 0:
        out[cuda.blockIdx.x] = partial[0]


def test_tree_reduction_in_dynamic_shared_memory():
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (5, 128))
    out = np.zeros(5, np.int64)
    run(compiled(total, "int64* int64*"), 5, 128, x, out, shared_bytes=1024)
    np.testing.assert_array_equal(out, x.sum(1))


def lookup(x, y):
    i = cuda.grid(1)
    weights, scaled = cuda.const.array_like(WEIGHTS), cuda.local.array(4, np.float32)
    for k in range(4):
        scaled[k] = x[i] * weights[(i + k) & 3]
    y[i] = scaled[i // 4 & 3]


def test_constant_and_local_arrays():
    i = np.arange(64)
    x, y = np.float32(i), np.zeros(64, np.float32)
    run(compiled(lookup, "float32* float32*"), 2, 32, x, y)
    np.testing.assert_array_equal(y, x * WEIGHTS[(i + i // 4) % 4])


def strided_sum(x, y, stride, taps):
    i = cuda.grid(1)
    result = np.float32(0)
    for tap in range(taps):
        result += x[i * stride + tap]
    y[i] = result


@pytest.mark.parametrize(
    ("stride", "taps", "sectors", "by_warp", "by_block"),
    [
        (1, 1, 16, 1, 1),
        (2, 1, 32, 1 / 2, 1 / 2),
        (8, 1, 128, 1 / 8, 1 / 8),
        (8, 8, 1024, 1 / 8, 1),
        (0, 1, 4, 1 / 8, 1 / 8),
    ],
)
def test_sector_use(stride, taps, sectors, by_warp, by_block):
    x, y = np.zeros(1024, np.float32), np.zeros(128, np.float32)
    program = compiled(strided_sum, "float32* float32* int32 int32")
    stats = run(program, 2, 64, x, y, np.int32(stride), np.int32(taps), count=True)
    assert (stats.loads.requests, stats.loads.bytes_requested) == (4 * taps, 512 * taps)
    assert (stats.loads.sectors, stats.loads.sector_use) == (sectors, by_warp)
    assert stats.block_loads.sector_use == by_block
    assert stats.stores.sector_use == 1
    assert {instruction.opcode for instruction in stats.accesses} == {"ld.global.f32", "st.global.f32"}
