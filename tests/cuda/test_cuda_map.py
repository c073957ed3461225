"""The elementwise, transpose and gather kernels: their results, and how well they use the GPU."""

import math

import numpy as np
import onnx
import pytest
from cuda_audit import audit
from support import cuda, model, normal, run, session

import tercet
from gpu_ep import emulator, steps
from gpu_ep.compiler import compile_launch, pack_arguments
from gpu_ep.devices.emulated import SM_COUNT, program_of
from gpu_ep.schedules import map as map_schedule
from gpu_ep.schedules.context import Context
from tercet import dtypes
from tercet.tensor import Tensor


def type_name(dtype):
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()


def graph(body, feeds, result, **initializers):
    inputs = ", ".join(f"{type_name(a.dtype)}{list(a.shape)} {name}" for name, a in feeds.items())
    return model(f"g ({inputs}) => ({type_name(result)}[] y) {{ {body} }}", **initializers)


def check(body, feeds, expected, **initializers):
    """Asserts the same bits from the provider under test and from an audit, which it returns."""
    proto = graph(body, feeds, expected.dtype, **initializers)
    report = audit(proto, feeds)
    for y in (report.outputs[0], run(proto, feeds, cuda())[0]):
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        assert y.tobytes() == expected.tobytes()
    return report


def sample(shape, dtype, seed=0):
    return (
        (normal(*shape, seed=seed) * 20).astype(dtype if dtype in dtypes.FLOATS else np.int64).astype(dtype)
    )


@pytest.mark.parametrize("dtype", [t for t in dtypes.ARITHMETIC if t != dtypes.BOOL], ids=str)
def test_a_fused_chain_is_one_kernel_of_16_byte_accesses(dtype):
    x, bias, skip = sample((2, 4, 8, 8), dtype), sample((4, 1, 1), dtype), sample((2, 4, 8, 8), dtype, 1)
    report = check("t = Add(x, b) y = Max(t, s)", {"x": x, "b": bias, "s": skip}, np.maximum(x + bias, skip))
    (launch,) = report.launches
    assert launch.stats.stores.bytes_requested == x.nbytes
    # int64 is not packed, so that the kernels of masks and indices do not depend on a sentence's length.
    assert launch.stats.stores.requests == x.nbytes // ((8 if dtype == dtypes.INT64 else 16) * steps.WARP)
    assert report.sector_use >= 0.9


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 5, 7), (7,)), ((4, 1, 8), (6, 1)), ((2, 3, 4, 6), (2, 1, 4, 1)), ((1,), (1,)), ((9, 2), (1,))],
)
def test_broadcasting(a, b):
    a, b = normal(*a), normal(*b, seed=1)
    check("y = Sub(a, b)", {"a": a, "b": b}, a - b)


def test_bools_select_and_nan_propagates():
    a = np.array([np.nan, 1, -np.inf, 2] * 4, np.float32)
    b = np.array([0, np.nan, 3, 2] * 4, np.float32)
    check("y = Less(a, b)", {"a": a, "b": b}, a < b)
    check("y = Where(c, a, b)", {"c": a < b, "a": a, "b": b}, np.where(a < b, a, b))
    for op, function in (("Max", np.maximum), ("Min", np.minimum)):
        (y,) = run(graph(f"y = {op}(a, b)", {"a": a, "b": b}, a.dtype), {"a": a, "b": b}, cuda())
        np.testing.assert_array_equal(y, function(a, b))


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64], ids=str)
@pytest.mark.parametrize("op", ["Exp", "Log", "Tanh", "Erf", "Sqrt", "Sigmoid", "Round", "Pow"])
def test_libdevice_math_matches_the_specification(op, dtype):
    feeds = {"x": np.linspace(0.05, 6, 64, dtype=dtype)}
    proto = graph("y = Pow(x, x)" if op == "Pow" else f"y = {op}(x)", feeds, dtype)
    x = feeds["x"].astype(np.float64)
    special = {
        "Erf": np.vectorize(math.erf),
        "Sigmoid": lambda t: 1 / (1 + np.exp(-t)),
        "Pow": lambda t: t**t,
    }
    expected = (special.get(op) or getattr(np, op.lower()))(x)
    for y in (audit(proto, feeds).outputs[0], run(proto, feeds, cuda())[0]):
        np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "float16"),
        ("float16", "bfloat16"),
        ("float64", "float16"),
        ("int64", "bool"),
        ("float32", "int8"),
    ],
)
def test_casts(source, target):
    x, target = sample((4, 16), np.dtype(source)), np.dtype(target)
    check(f"y = Cast<to={onnx.helper.np_dtype_to_tensor_dtype(target)}>(x)", {"x": x}, x.astype(target))


@pytest.mark.parametrize(("start", "end", "step"), [(1, 9, 1), (2, 10, 1), (0, 12, 3), (10, 2, -1)])
def test_unaligned_and_strided_slices(start, end, step):
    x = normal(5, 12)
    bounds = {name: np.array([value]) for name, value in (("s", start), ("e", end), ("a", 1), ("t", step))}
    check("y = Slice(x, s, e, a, t)", {"x": x}, x[:, start:end:step], **bounds)


@pytest.mark.parametrize(("mode", "value"), [("constant", 0.0), ("constant", -0.0), ("reflect", 0.0)])
def test_padding_writes_part_of_a_buffer(mode, value):
    x, widths = normal(3, 4), ((1, 2), (3, 1))
    expected = np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))
    check(
        f'y = Pad<mode="{mode}">(x, p, v)',
        {"x": x},
        expected,
        p=np.array([1, 3, 2, 1]),
        v=np.array(value, "f"),
    )


def test_a_copy_keeps_the_payload_of_a_nan():
    x = np.arange(0x7C01, 0x7C21, dtype=np.uint16).view(np.float16).reshape(4, 8)
    check("y = Transpose(x)", {"x": x}, x.T)


def test_a_long_odd_map_still_moves_16_bytes_at_a_time():
    x = normal(map_schedule.SPLIT_ELEMENTS * 3 + 3)
    report = check("y = Neg(x)", {"x": x}, -x)
    assert report.blocks == [192, 1]
    assert report.instructions_per_output_byte < 1.5


def test_a_new_shape_compiles_nothing():
    first, second = (
        check("y = Sub(a, b)", {"a": a, "b": a[0]}, a - a[0]) for a in (normal(3, 8), normal(17, 100))
    )
    assert first.launches[0].kernel is second.launches[0].kernel


TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((1, 3, 224, 224), TO_NHWC, "float32"),
        ((1, 3, 224, 224), TO_NHWC, "float16"),
        ((1, 224, 224, 3), TO_NCHW, "uint8"),
        ((1, 2, 64, 64), TO_NHWC, "float64"),
        ((3, 64, 56, 56), TO_NHWC, "float32"),
        ((1, 7, 7, 512), TO_NCHW, "float32"),
        ((1, 256, 14, 14), TO_NHWC, "float32"),
        ((1, 96, 55, 55), TO_NHWC, "float32"),
        ((771, 712), (1, 0), "float32"),
    ],
    ids=str,
)
def test_transposes_use_the_sectors_they_touch(shape, axes, dtype):
    x = sample(shape, np.dtype(dtype))
    report = check(f"y = Transpose<perm={list(axes)}>(x)", {"x": x}, x.transpose(axes))
    assert report.kernels == ["tiled"]
    assert report.block_sector_use >= 0.9
    assert x.nbytes < 500_000 or report.blocks[0] >= SM_COUNT


def test_a_transpose_with_two_long_odd_sides_loses_one_sector_in_each_run():
    x = normal(771, 715)
    # A side of 64 elements fills 8 sectors and straddles 9.
    assert check("y = Transpose(x)", {"x": x}, x.T).block_sector_use >= 8 / 9


@pytest.mark.parametrize("shape", [(2, 17, 33), (1, 300, 2), (3, 2, 300), (40, 3, 3), (1, 5, 1025)], ids=str)
def test_transposes_of_ragged_and_tiny_matrices(shape):
    x = normal(*shape)
    check("y = Transpose<perm=[0,2,1]>(x)", {"x": x}, x.transpose(0, 2, 1))


def test_a_formula_and_a_cast_fuse_into_a_transpose():
    feeds = {"a": normal(40, 24), "b": normal(24, 40, dtype=np.float16), "c": normal(24, 40, seed=1)}
    body = """bt = Transpose(b) ct = Transpose(c) wide = Cast<to=1>(bt)
              d = Sub(a, ct) e = Div(d, wide) y = Cast<to=10>(e)"""
    expected = ((feeds["a"] - feeds["c"].T) / feeds["b"].T).astype(np.float16)
    assert check(body, feeds, expected).kernels[-1] == "tiled"


def test_the_64_bit_kernels_give_the_same_results(monkeypatch):
    monkeypatch.setattr(steps, "NARROW_LIMIT", 0)
    x, i = normal(3, 20, 28), np.array([2, -1], np.int32)
    reports = [
        check("y = Sub(x, b)", {"x": x, "b": x[0, :, :1]}, x - x[0, :, :1]),
        check("y = Transpose<perm=[0,2,1]>(x)", {"x": x}, x.transpose(0, 2, 1)),
        check("y = Gather<axis=1>(x, i)", {"x": x, "i": i}, x[:, i]),
    ]
    assert all("mul.hi.u64" in report.launches[0].kernel.ptx for report in reports)


def test_a_map_reaches_past_2_to_the_32_elements():
    row = Tensor.empty((4096,), dtypes.UINT8)
    y = Tensor.empty(((1 << 20) + 3, 4096), dtypes.UINT8)
    (launch,) = map_schedule.copy(row.broadcast_to(y.shape), y, Context(SM_COUNT))
    memory, values = emulator.Memory(), sample(row.shape, row.dtype)
    addresses = {tensor.buffer: memory.allocate(tensor.size) for tensor in (row, y)}
    memory.write(addresses[row.buffer], values)
    arguments = pack_arguments(launch, lambda tensor: addresses[tensor.buffer])
    program = program_of(compile_launch(launch))
    emulator.launch(program, memory, launch.grid, launch.block, arguments, blocks=[launch.grid[0] - 1])
    np.testing.assert_array_equal(memory.read(addresses[y.buffer] + y.size - 4096, 4096), values)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "index_type"),
    [((9, 64), 0, "float32", "int64"), ((3, 9, 5), 1, "float16", "int32"), ((4, 9), 1, "int64", "int64")],
)
def test_gather(shape, axis, dtype, index_type):
    x, i = sample(shape, np.dtype(dtype)), np.array([[8, -9, 3], [0, -1, 3]], index_type)
    check(f"y = Gather<axis={axis}>(x, i)", {"x": x, "i": i}, x.take(i, axis))


@pytest.mark.parametrize("bad", [3, -4, 1 << 32, -(1 << 63)])
def test_a_bad_index_names_the_first_failing_node_and_the_session_goes_on(bad):
    gathers = session(
        model("""g (float[3] x, int64[2] i, int64[2] j) => (float[] y) {
            [good] a = Gather(x, j)
            [first] b = Gather(x, i)
            [second] c = Gather(b, i)
            y = Add(a, c)
        }"""),
        cuda(),
    )
    x, good = np.array([1, 2, 4], np.float32), np.array([1, 0])
    with pytest.raises(
        tercet.InputError, match=f"'first': index {bad} is out of range for an axis of size 3"
    ):
        gathers.run(None, {"x": x, "i": np.array([0, bad]), "j": good})
    assert gathers.run(None, {"x": x, "i": good, "j": good})[0].tolist() == [3, 3]


@pytest.mark.parametrize(("op", "ulps"), [("Sin", 2), ("Cos", 2), ("Tan", 4)])
def test_trigonometry_is_accurate_for_every_exponent_without_local_memory(op, ulps):
    every_exponent = np.arange(0, 1 << 32, 200003).astype(np.uint32).view(np.float32)
    # The last is the float32 that comes closest to a multiple of pi / 2.
    hard = np.float32([-0.0, np.inf, *np.arange(-999, 999) * np.pi / 4, 16367173 * 2.0**72])
    feeds = {"x": np.concatenate([every_exponent, hard])}
    proto = graph(f"y = {op}(x)", feeds, dtypes.FLOAT32)
    with np.errstate(invalid="ignore"):
        exact = getattr(np, op.lower())(feeds["x"].astype(np.float64))
    for y in (audit(proto, feeds).outputs[0], run(proto, feeds, cuda())[0]):
        known = ~np.isnan(exact)
        np.testing.assert_array_equal(np.isnan(y), ~known)
        np.testing.assert_array_equal(np.signbit(y[known]), np.signbit(exact[known]))
        assert (abs(y - exact)[known] / np.spacing(abs(exact[known]).astype(np.float32))).max() < ulps
