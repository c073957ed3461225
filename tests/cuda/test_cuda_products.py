"""Conv and MatMul: what the libraries are asked for, and that the answer is right."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import LAYOUTS, cuda, model, normal, relative_error, run, session

from gpu_ep.steps import Launch, LibraryCall
from gpu_ep.timing import ResidentRun
from tercet import dtypes

TYPES = {
    "float": dtypes.FLOAT32,
    "double": dtypes.FLOAT64,
    "float16": dtypes.FLOAT16,
    "bfloat16": dtypes.BFLOAT16,
}
# One rounding of the result for the 16-bit types. TF32 would miss the float32 bound a hundredfold.
TOLERANCES = {"float": 3e-6, "double": 1e-14, "float16": 2**-11, "bfloat16": 2**-8}

CONVOLUTIONS = {
    "plain": ((2, 32, 9, 8), (16, 32, 3, 3), "pads=[1,1,1,1]"),
    "pointwise": ((1, 8, 5, 5), (4, 8, 1, 1), "strides=[2,2]"),
    "one channel": ((1, 1, 6, 6), (1, 1, 3, 3), "group=1"),
    "1-D": ((2, 3, 17), (5, 3, 4), "strides=[2], pads=[2,2], dilations=[2]"),
    "3-D": ((1, 4, 5, 6, 7), (6, 2, 2, 3, 3), "group=2, pads=[0,1,1,0,1,1]"),
    "depthwise": ((2, 6, 8, 8), (12, 1, 3, 3), "group=6, dilations=[2,1]"),
    "uneven pads": ((2, 3, 8, 7), (4, 3, 3, 2), "pads=[0,2,1,0]"),
    "same upper": ((1, 3, 8, 8), (4, 3, 3, 3), 'auto_pad="SAME_UPPER", strides=[2,2]'),
}


def declare(name, kind, array):
    return f"{kind}{list(array.shape)} {name}"


def convolution(case, kind="float"):
    """A model, its feeds, and the result in float64."""
    x_shape, w_shape, attributes = CONVOLUTIONS[case]
    x, w = normal(*x_shape, dtype=TYPES[kind]), normal(*w_shape, dtype=TYPES[kind])

    def graph(kind, w):
        return model(f"g ({declare('x', kind, x)}) => ({kind}[] y) {{ y = Conv<{attributes}>(x, w) }}", w=w)

    (expected,) = ReferenceEvaluator(graph("double", w.astype(float))).run(None, {"x": x.astype(float)})
    return graph(kind, w), {"x": x}, expected


def steps_of(proto, feeds, layout="auto"):
    return ResidentRun(session(proto, cuda(layout)), feeds).steps


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("case", "kind"),
    [*((case, "float") for case in CONVOLUTIONS), *(("plain", kind) for kind in list(TYPES)[1:])],
)
def test_convolution_matches_float64(case, kind, layout):
    proto, feeds, expected = convolution(case, kind)
    (y,) = run(proto, feeds, cuda(layout))
    assert y.dtype == TYPES[kind]
    assert relative_error(y.astype(float), expected) < TOLERANCES[kind]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_convolution_takes_computed_weights_and_an_unaligned_input(layout):
    proto = model("""g (float[2,3,3,3] x, float[2,2,3,4] k) => (float[] y) {
        one = Constant<value_ints=[1]>()
        two = Constant<value_ints=[2]>()
        second = Slice(x, one, two)
        w = Transpose<perm=[3,2,0,1]>(k)
        y = Conv(second, w)
    }""")
    feeds = {"x": normal(2, 3, 3, 3), "k": normal(2, 2, 3, 4)}
    (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    assert relative_error(run(proto, feeds, cuda(layout))[0], expected) < TOLERANCES["float"]


def test_an_end_pad_that_no_window_reaches_costs_no_copy():
    text = "g (float[1,2,8,8] x) => (float[] y) { y = Conv<pads=[1,1,0,0], strides=[2,2]>(x, w) }"
    proto, feeds = model(text, w=normal(2, 2, 3, 3)), {"x": normal(1, 2, 8, 8)}
    (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    assert [type(step) for step in steps_of(proto, feeds, "NCHW")] == [LibraryCall]
    assert relative_error(run(proto, feeds, cuda("NCHW"))[0], expected) < TOLERANCES["float"]


def test_weights_are_relaid_once_for_all_batch_sizes():
    proto = model("g (float[N,4,5,5] x) => (float[] y) { y = Conv(x, w) }", w=normal(4, 4, 3, 3))
    nhwc = session(proto, cuda("NHWC"))
    steps = [step for n in (1, 2) for step in ResidentRun(nhwc, {"x": normal(n, 4, 5, 5)}).steps]
    first, second = (step.operands[1] for step in steps if isinstance(step, LibraryCall))
    assert first.is_constant and first.buffer is second.buffer


# The stored shapes, the permutation that each is read through, and the copies that this takes.
PRODUCTS = {
    "plain": ((5, 70), (0, 1), (70, 3), (0, 1), 0),
    "a transposed": ((7, 5), (1, 0), (7, 3), (0, 1), 0),
    "b transposed": ((5, 7), (0, 1), (3, 7), (1, 0), 0),
    "outer product": ((5, 1), (0, 1), (3, 1), (1, 0), 0),
    "vectors": ((7,), (0,), (7,), (0,), 0),
    "batched": ((2, 3, 5, 7), (0, 1, 2, 3), (2, 3, 4, 7), (0, 1, 3, 2), 0),
    "a shared": ((5, 7), (0, 1), (3, 7, 4), (0, 1, 2), 0),
    "b shared": ((2, 3, 5, 7), (0, 1, 2, 3), (7, 4), (0, 1), 0),
    "b shared, a transposed": ((3, 7, 5), (0, 2, 1), (7, 4), (0, 1), 0),
    "heads of one sequence": ((1, 5, 3, 8), (0, 2, 1, 3), (1, 6, 3, 8), (0, 2, 3, 1), 0),
    "heads of two sequences": ((2, 5, 3, 8), (0, 2, 1, 3), (2, 3, 8, 6), (0, 1, 2, 3), 1),
    "partly broadcast": ((2, 1, 5, 7), (0, 1, 2, 3), (3, 7, 4), (0, 1, 2), 2),
    "batch innermost": ((5, 7, 3), (2, 0, 1), (3, 7, 4), (0, 1, 2), 1),
}


def product(case, kind="float"):
    a_shape, a_axes, b_shape, b_axes, _ = PRODUCTS[case]
    a, b = normal(*a_shape, dtype=TYPES[kind]), normal(*b_shape, dtype=TYPES[kind], seed=1)
    proto = model(f"""g ({declare("a", kind, a)}, {declare("b", kind, b)}) => ({kind}[] y) {{
        left = Transpose<perm={list(a_axes)}>(a)
        right = Transpose<perm={list(b_axes)}>(b)
        y = MatMul(left, right)
    }}""")
    return (
        proto,
        {"a": a, "b": b},
        np.asarray(a.astype(float).transpose(a_axes) @ b.astype(float).transpose(b_axes)),
    )


@pytest.mark.parametrize(
    ("case", "kind"),
    [*((case, "float") for case in PRODUCTS), *(("plain", kind) for kind in list(TYPES)[1:])],
)
def test_product_is_right_and_copies_only_what_cublaslt_cannot_describe(case, kind):
    proto, feeds, expected = product(case, kind)
    (y,) = run(proto, feeds, cuda())
    assert relative_error(y.astype(float), expected) < TOLERANCES[kind]
    assert sum(isinstance(step, Launch) for step in steps_of(proto, feeds)) == PRODUCTS[case][-1]


def test_a_batch_that_shares_its_weights_is_one_tall_product():
    (call,) = steps_of(*product("b shared")[:2])
    assert (call.descriptor.batch, call.descriptor.y.columns) == (1, 30)


@pytest.mark.parametrize(("start", "end", "step", "alignment"), [(1, 6, 1, 4), (2, 7, 1, 8), (8, 3, -1, 256)])
def test_the_alignment_of_a_sliced_operand_is_declared(start, end, step, alignment):
    bounds = {name: np.array([value]) for name, value in (("s", start), ("e", end), ("axis", 1), ("t", step))}
    text = "g (float[4,9] x) => (float[] y) { a = Slice(x, s, e, axis, t) y = MatMul(a, w) }"
    x, w = normal(4, 9), normal(5, 3)
    proto = model(text, w=w, **bounds)
    assert steps_of(proto, {"x": x})[-1].descriptor.b.alignment == alignment
    assert relative_error(run(proto, {"x": x}, cuda())[0], x[:, start:end:step] @ w) < TOLERANCES["float"]
