"""Reductions, running totals, selections and Einsum, against NumPy."""

import numpy as np
import pytest
import support
from reduction_graphs import assert_matches_ort, graph, ints, run, whole_numbers
from support import normal

import tercet

NUMPY = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
    "L1": lambda x, axes: np.abs(x).sum(axes),
    "L2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "SumSquare": lambda x, axes: (x * x).sum(axes),
    "LogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
}
TYPE_NAMES = {"float32": "float", "float64": "double"}


def output_like(x, name="y"):
    return f"{TYPE_NAMES.get(x.dtype.name, x.dtype.name)}[] {name}"


def reduce(name, x, *axes, **options):
    body = f"y = Reduce{name}<keepdims = 0>(x, axes)"
    return run(body, output_like(x), x=x, axes=ints(*axes), **options)[0]


@pytest.mark.parametrize("name", NUMPY)
@pytest.mark.parametrize("axes", [(0,), (1, 3), (-1,), (0, 2), (2, 1)])
def test_reductions_follow_a_transposed_input(name, axes):
    x = normal(3, 2, 4, 17)
    body = f"t = Transpose<perm = [1, 3, 0, 2]>(x) y = Reduce{name}<keepdims = 0>(t, axes)"
    (y,) = run(body, x=x, axes=ints(*axes))
    assert support.relative_error(y, NUMPY[name](x.transpose(1, 3, 0, 2), axes)) < 1e-6


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"])
@pytest.mark.parametrize("axis", [0, 1])
def test_integer_reductions_are_exact(name, axis):
    x = whole_numbers(9, 11) | 1
    np.testing.assert_array_equal(reduce(name, x, axis), NUMPY[name](x, axis).astype(np.int64), strict=True)


def test_long_integer_sums_keep_every_bit():
    x = whole_numbers(50_001, low=-(2**60), high=2**60)
    assert reduce("Sum", x, 0) == x.sum()


def test_float_sums_of_whole_numbers_are_whole():
    x = np.tri(41, dtype=np.float32)
    np.testing.assert_array_equal(reduce("Sum", x, 1), x.sum(1))


def test_long_sums_are_accurate_on_any_number_of_threads():
    feeds = {"x": np.full(1_000_003, 0.1, np.float32)}
    proto = graph("y = ReduceSum(x)", feeds)
    one, two = (support.run(proto, feeds, intra_op_num_threads=n)[0] for n in (1, 2))
    assert one == two
    np.testing.assert_allclose(one, feeds["x"].sum(dtype=np.float64), rtol=1e-5)


def test_float16_sums_accumulate_in_float32():
    assert reduce("Sum", np.ones(5000, np.float16), 0) == 5000


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("Sum", np.float32, 0),
        ("Prod", np.float32, 1),
        ("Min", np.float32, np.inf),
        ("LogSumExp", np.float32, -np.inf),
        ("Max", np.int32, -(2**31)),
        ("Min", np.uint64, 2**64 - 1),
        ("Min", np.bool_, True),
    ],
)
def test_an_empty_set_gives_the_identity(name, dtype, expected):
    np.testing.assert_array_equal(
        reduce(name, np.zeros((2, 0), dtype), 1), np.full(2, expected, dtype), strict=True
    )


def test_log_sum_exp_survives_infinities():
    x = np.array([[np.inf, 1], [-np.inf, -np.inf], [np.nan, 1], [1000, 1000]], np.float32)
    np.testing.assert_allclose(reduce("LogSumExp", x, 1), [np.inf, -np.inf, np.nan, 1000 + np.log(2)])


@pytest.mark.parametrize(("name", "last"), [("Max", 0), ("Max", 1), ("Min", 0), ("Min", 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_arg_extremes_settle_ties_and_nan(name, last, axis):
    x = whole_numbers(37, 70, dtype=np.float32)
    x[3, [5, 66]] = x[30, 5] = np.nan
    x[7] = -np.inf
    body = f"y = Arg{name}<axis = {axis}, keepdims = 0, select_last_index = {last}>(x)"
    find = np.argmax if name == "Max" else np.argmin
    expected = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
    np.testing.assert_array_equal(run(body, "int64[] y", x=x)[0], expected)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_only_before_opset_13(name, opset):
    assert_matches_ort(f"y = {name}<axis = 1>(x)", opset=opset, x=normal(2, 17, 19) * 20)


@pytest.mark.parametrize("name", ["Sum", "Min", "Prod", "L2", "LogSumExp"])
def test_cuda_inherits_float_reductions(name):
    x = normal(3, 21, 8)
    assert support.relative_error(reduce(name, x, 1, provider=support.cuda()), NUMPY[name](x, 1)) < 1e-6


@pytest.mark.parametrize("attributes", ["reverse = 0", "reverse = 1", "exclusive = 1, reverse = 1"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_running_sums(attributes, axis):
    assert_matches_ort(f"y = CumSum<{attributes}>(x, axis)", x=normal(1, 6, 19), axis=np.array(axis))


def test_running_log_sum_exp_survives_infinities():
    x = np.array([[-np.inf, -np.inf, 0, 900, 900], [1, np.inf, np.inf, np.nan, 0]], np.float32)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x, 1)
    np.testing.assert_allclose(run("y = LogCumSumExp<axis = 1>(x)", opset=29, x=x)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 7, 100])
@pytest.mark.parametrize("dtype", [np.float16, np.int64])
def test_top_k_is_a_stable_sort(largest, k, dtype):
    x = whole_numbers(2, 100, 3, dtype=dtype)
    if dtype == np.float16:
        x[0, [4, 50, 99]] = np.nan
    body = f"y, places = TopK<axis = 1, largest = {largest}>(x, k)"
    y, places = run(body, f"{output_like(x)}, int64[] places", x=x, k=ints(k))
    keys = np.nan_to_num(x.astype(np.float64), nan=99)
    np.testing.assert_array_equal(places, np.argsort(-keys if largest else keys, 1, kind="stable")[:, :k])
    np.testing.assert_array_equal(y, np.take_along_axis(x, places, 1))


def test_non_zero_follows_its_data_from_run_to_run():
    session = support.session(graph("y = NonZero(x)", {"x": normal(1)}, "int64[] y"))
    sparse = np.maximum(normal(3, 5, 7), 0)
    for x in (
        sparse,
        sparse[::-1].copy(),
        sparse * 0,
        sparse[:0],
        np.array([np.nan, -0.0, 1e-40], np.float32),
    ):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.array(np.nonzero(x)), strict=True)


@pytest.mark.parametrize("x", [np.array([[0, 1j], [2, 0]], np.complex64), np.array(["a", "", "b"], object)])
def test_non_zero_of_other_types(x):
    np.testing.assert_array_equal(run("y = NonZero(x)", "int64[] y", x=x)[0], np.nonzero(x))


@pytest.mark.parametrize("attributes", ["", "<axis = -1>"])
@pytest.mark.parametrize("keep", [[1, 0, 1], [0, 0], []])
def test_compress(attributes, keep):
    x, keep = normal(2, 4), np.array(keep, bool)
    expected = np.compress(keep, x, -1 if attributes else None)
    np.testing.assert_array_equal(
        run(f"y = Compress{attributes}(x, keep)", x=x, keep=keep)[0], expected, strict=True
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bkhd->bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("...ij,...jk", [(1, 3, 4, 5), (2, 1, 5, 6)]),
        ("iji,k->kj", [(3, 4, 3), (2,)]),
        ("ab,bc,cd,a->d", [(2, 3), (3, 4), (4, 5), (2,)]),
        ("ij,ij->", [(1, 4), (3, 4)]),
        ("bA", [(2, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        (",i", [(), (3,)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_einsum(equation, shapes, dtype):
    feeds = {f"x{i}": whole_numbers(*shape, 1, dtype=dtype).reshape(shape) for i, shape in enumerate(shapes)}
    (y,) = run(f'y = Einsum<equation = "{equation}">({", ".join(feeds)})', output_like(feeds["x0"]), **feeds)
    np.testing.assert_array_equal(y, np.einsum(equation, *feeds.values()), strict=True)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = ReduceSum(x, five)", "axis 5 is out of range"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range"),
        ("y = CumSum(x, five)", "axis 5 is out of range"),
        ("y, i = TopK(x, five)", "k is 5"),
        ("i = ArgMax(nothing) y = Cast<to = 1>(i)", "axis 0 is empty"),
        ("y = Compress<axis = 0>(x, keep)", "index 2 is out of range"),
        ('y = Einsum<equation = "ii">(x)', "unequal size"),
        ('y = Einsum<equation = "ij,jk">(x, x)', "size of j"),
        ('y = Einsum<equation = "ijk">(x)', "rank 2"),
        ('y = Einsum<equation = "ij->k">(x)', "no input has"),
        ('y = Einsum<equation = "i.j">(x)', "not a valid term"),
    ],
)
def test_faults_are_named(body, cause):
    with pytest.raises(tercet.Error, match=cause):
        run(body, x=normal(2, 3), five=ints(5), nothing=normal(0), keep=np.ones(3, bool))
