import re

import numpy as np
import pytest
import support
from openvino_harness import assert_matches_cpu, check, floats, integers, mixed_session, regions_of
from support import model, normal

import tercet
from ov_ep.geometry import Surveyor
from ov_ep.guards import guards_for

NON_FINITE = np.tile(floats(np.nan, 1, -np.inf, -np.inf, np.inf, -2), 4).reshape(1, 2, 12)


def guarded_names(proto, x=NON_FINITE):
    (region,) = regions_of(support.session(proto, "openvino"))
    guards = guards_for(region, Surveyor(region).survey([x]))
    return [value.name for value in (*dict(guards.inputs), *guards.norms, *guards.fences)]


def unary(nodes):
    return model(f"g (float[n, c, w] x) => (y) <float zero = {{0}}, float big = {{3e38}}> {{ {nodes} }}")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(x)",
        "y = Exp(x)",
        "y = Max(x, zero)",
        "y = Clip(x, zero)",
        "y = MaxPool<kernel_shape = [2], strides = [2]>(x)",
        "a = Neg(x) y = GlobalMaxPool(a)",
    ],
)
def test_non_finite_inputs_get_the_cpu_result(nodes):
    check(unary(nodes), reruns=True, x=NON_FINITE)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, x)",
        "y = Mul(x, zero)",
        "y = Sub(x, x)",
        "a = Abs(x) b = Neg(a) y = Sum(b, x)",
        "y = Transpose(x)",
    ],
)
def test_operators_that_keep_non_finite_values_need_no_guard(nodes):
    assert guarded_names(unary(nodes)) == []
    check(unary(nodes), x=NON_FINITE)


@pytest.mark.parametrize(
    "maker",
    ["Sqrt(x)", "Log(x)", "Div(x, x)", "Div(x, zero)", "Reciprocal(x)", "Exp(x)", "Pow(x, x)", "Mul(x, big)"],
)
def test_non_finite_values_made_inside_a_region_get_the_cpu_result(maker):
    proto = unary(f"a = {maker} b = Neg(a) y = MaxPool<kernel_shape = [1]>(b)")
    check(proto, reruns=True, x=floats(-1.5, 0, 4, 200).reshape(1, 1, 4))


def test_a_value_is_watched_only_where_its_bounds_do_not_prove_it_finite():
    assert guarded_names(unary("a = Relu(x) y = Sqrt(a)")) == ["x"]
    assert guarded_names(unary("a = Sqrt(x) y = Relu(a)")) == ["x", "a"]


def test_a_spelt_out_layer_norm_needs_no_guard_of_its_own():
    nodes = """m = ReduceMean<axes = [-1]>(IN) d = Sub(IN, m) s = Pow(d, two) v = ReduceMean<axes = [-1]>(s)
               e = Add(v, epsilon) r = Sqrt(e) OUT = Div(d, r)"""
    layers = [re.sub(r"\b([mdsver])\b", rf"\g<1>{i}", nodes) for i in range(8)]
    body = " ".join(each.replace("IN", f"x{i}").replace("OUT", f"x{i + 1}") for i, each in enumerate(layers))
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-12)}
    proto = model(f"g (float[n, c, w] x0) => (x8) {{ {body} }}", 17, **constants)
    assert guarded_names(proto) == ["x0"]


def test_an_overflow_deep_in_a_region_is_not_lost_in_a_relu():
    layers = " ".join(f"c{i} = Conv(x{i}, w) x{i + 1} = Relu(c{i})" for i in range(12))
    proto = model(
        f"g (float[1, 2, n] x0) => (x12) {{ {layers} }}", w=1e4 * floats(2, -1, 2, -1).reshape(2, 2, 1)
    )
    x = np.ones((1, 2, 3), np.float32)
    assert np.isnan(support.run(proto, {"x0": x})[0]).all()
    check(proto, reruns=True, x0=x)
    check(proto, x0=0 * x)


@pytest.mark.parametrize(("masked", "reruns"), [((0, 1, 1), False), ((0, 0, 0), False), ((3, 1, 1), True)])
def test_a_mask_of_the_lowest_float_stays_on_openvino_unless_it_overflows(masked, reruns):
    proto = model(
        """g (float[3] x, int64[3] mask) => (y) <float one = {1}, float lowest = {-3.4028234e38}> {
            kept = Cast<to = 1>(mask) hidden = Sub(one, kept) bias = Mul(hidden, lowest)
            scores = Add(x, bias) y = Softmax(scores)
        }"""
    )
    check(proto, reruns, x=normal(3), mask=integers(*masked))


def test_inputs_that_are_about_to_overflow_get_the_cpu_result():
    proto = unary("a = Mul(x, x) b = Neg(a) y = GlobalMaxPool(b)")
    check(proto, reruns=True, x=floats(1e30, 2e30).reshape(1, 1, 2))


def test_openvino_runs_again_after_a_guard_has_failed():
    proto = unary("y = Relu(x)")
    session = support.session(proto, "openvino")
    assert_matches_cpu(session, proto, {"x": NON_FINITE}, reruns=True)
    assert_matches_cpu(session, proto, {"x": normal(*NON_FINITE.shape)})


def test_large_integers_stay_exact():
    proto = model("g (int64[2] x) => (y) { y = Concat<axis = 0>(x, x) }")
    check(proto, x=integers(2**24, -5))
    check(proto, reruns=True, x=integers(2**40 + 3, -5))


def test_a_slice_to_the_largest_integer_keeps_its_last_element():
    proto = model("g (float[4] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b) }")
    check(proto, x=normal(4), a=integers(1), b=integers(2**63 - 1))


def test_shape_arithmetic_past_32_bits_stays_exact():
    proto = model("g (float[n] x) => (y) { s = Shape(x) square = Mul(s, s) y = Mul(square, square) }")
    session = support.session(proto, "openvino")
    assert_matches_cpu(session, proto, {"x": normal(3)})
    assert_matches_cpu(session, proto, {"x": normal(1000)}, reruns=True)


def test_integer_inputs_are_held_to_what_the_arithmetic_on_them_allows():
    proto = model("g (int64[2] x) => (y) { y = Mul(x, x) }")
    check(proto, x=integers(4096, -3))
    check(proto, reruns=True, x=integers(4097, 2**20 + 1))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(x, i)",
        "j = Transpose(i) y = Gather(x, j)",
        "j = Max(i, i) y = Gather(x, j)",
        "j = Max(i, i) y = ScatterND(x, j, u)",
        "j = Max(i, i) y = GatherElements(x, j)",
        "y = GatherND(x, i)",
        "y = Gather(x, fixed)",
        "y = ScatterElements(x, i, u)",
        "y = ScatterND(x, i, u)",
    ],
)
@pytest.mark.parametrize("index", [3, -4, 2**32])
def test_an_index_out_of_range_is_the_cpu_providers_error(nodes, index):
    indices = integers(0, index).reshape(2, 1)
    proto = model(f"g (float[n, 1] x, int64[2, 1] i, float[2, 1] u) => (y) {{ {nodes} }}", fixed=indices)
    with pytest.raises(tercet.InputError, match=f"node with output 'y': index {index} is out of range"):
        mixed_session(proto).run(None, {"x": normal(3, 1), "i": indices, "u": normal(2, 1)})


@pytest.mark.parametrize(("indices", "reruns"), [((2, 0, 2), False), ((-1, -3, 2), True)])
def test_scatter_reductions_take_indices_from_either_end(indices, reruns):
    proto = model(
        'g (float[3] x, float[3] u) => (y) { y = ScatterElements<reduction = "add">(x, i, u) }',
        i=integers(*indices),
    )
    check(proto, reruns, x=normal(3), u=normal(3, seed=1))
