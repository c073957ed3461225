import numpy as np
import onnx
import pytest
from support import cpu, cuda, model, normal, run, run_ort, session

import tercet

NESTED = model(
    """g (float[3] x, float[3] z, int64 n) => (float[3] y, int64[?] seen) <int64 two = {2}, bool yes = {1}> {
        twice = Add(z, z)
        [loop] y, seen = Loop(n, yes, x) <body = body (int64 i, bool go, float[3] sum)
                => (bool on, float[3] next, int64 at) {
            early = Less(i, two)
            [if] next = If(early) <
                then_branch = a () => (float[3] added) { [add] added = Add(sum, bias) },
                else_branch = b () => (float[3] scaled) { scaled = Mul(sum, twice) }
            >
            on = Identity(go)
            at = Identity(i)
        }>
    }""",
    bias=np.float32([10, 20, 30]),
)


@pytest.mark.parametrize(
    "providers", [[cpu()], [cuda()], ["openvino", "cpu"]], ids=["cpu", "cuda", "openvino"]
)
def test_an_if_in_a_loop_reads_values_from_the_top_level(providers):
    ready = tercet.InferenceSession(NESTED, providers=providers)
    for trips in (4, 0, 1):
        feeds = {"x": normal(3), "z": normal(3, seed=1), "n": np.array(trips)}
        for ours, expected in zip(ready.run(None, feeds), run_ort(NESTED, feeds)):
            np.testing.assert_allclose(ours, expected, rtol=1e-6, strict=True)


def test_bodies_are_placed_and_explained_like_any_graph():
    rows = {row.name: row for row in session(NESTED, cuda()).explain()}
    assert rows["add"].provider == "CUDAExecutionProvider"
    assert [rows[name].reason for name in ("loop", "if")] == ["control flow, steered by the host"] * 2


def test_a_body_may_return_an_outer_value_directly():
    branches = "then_branch = a () => (float[2] x) {}, else_branch = b () => (float[2] w) {}"
    ready = session(
        model(f"g (bool c, float[2] x) => (float[2] y) {{ y = If(c) <{branches}> }}", w=np.float32([5, 6]))
    )
    x = np.float32([1, 2])
    for condition, expected in [(True, [1, 2]), (False, [5, 6])] * 2:
        (y,) = ready.run(None, {"c": np.array(condition), "x": x})
        assert y.tolist() == expected
        y[...] = 0
    assert [row.op_type for row in ready.explain()] == ["If"]


def test_a_fault_in_a_branch_is_an_error_only_when_it_is_taken():
    branches = (
        "then_branch = a () => (float[] r) { [bad] r = Gather(w, i) }, else_branch = b () => (float[] w) {}"
    )
    ready = session(
        model(f"g (bool c) => (float[] y) {{ y = If(c) <{branches}> }}", w=normal(2), i=np.int64([5]))
    )
    np.testing.assert_array_equal(ready.run(None, {"c": False})[0], normal(2))
    with pytest.raises(tercet.InputError, match="Gather node 'bad'"):
        ready.run(None, {"c": True})


def test_a_carried_value_may_grow_until_the_body_says_stop():
    proto = model(
        """g (float[1] x) => (float[?] y) <bool yes = {1}, int64 most = {8}> {
            y = Loop(, yes, x) <body = body (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
                t = Concat<axis=0>(s, s)
                size = Size(t)
                on = Less(size, most)
            }>
        }"""
    )
    assert run(proto, {"x": np.float32([3])})[0].tolist() == [3] * 8


def test_scan_runs_along_any_axis_in_either_direction():
    proto = model(
        """g (float[2] start, float[2, 5] x) => (float[2] end, float[2, 5] sums) {
            end, sums = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = body (float[2] s, float[2] item) => (float[2] t, float[2] u) { t = Add(s, item) u = Neg(t) }
            >
        }"""
    )
    feeds = {"start": normal(2), "x": normal(2, 5)}
    for ours, expected in zip(run(proto, feeds), run_ort(proto, feeds)):
        np.testing.assert_array_equal(ours, expected)


def with_functions(graph, functions):
    header = '<ir_version: 10, opset_import: ["" : 22, "local" : 1]>\n'
    scope = '\n<domain: "local", opset_import: ["" : 22, "local" : 1]>\n'
    return onnx.parser.parse_model(header + graph + "".join(scope + function for function in functions))


def test_functions_nest_and_pass_attributes_on():
    proto = with_functions(
        "g (float[3] x) => (float[3] y, float[3] z) { [call] y, z = local.Outer<slope=0.5>(x) }",
        [
            "Outer <slope> (a) => (b, c) { b = local.Inner<alpha: float = @slope>(a) c = local.Inner(a) }",
            "Inner <alpha: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }",
        ],
    )
    ready = session(proto)
    assert [y.tolist() for y in ready.run(None, {"x": np.float32([-4, 0, 1])})] == [[-2, 0, 1], [-1, 0, 1]]
    assert [(row.name, "2 nodes on CPU" in row.reason) for row in ready.explain()] == [("call", True)]


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        (["F0 (a) => (b) { b = local.F0(a) }"], "recursive"),
        (
            [f"F{i} (a) => (c) {{ b = local.F{i + 1}(a) c = local.F{i + 1}(b) }}" for i in range(40)],
            "expand to more",
        ),
        (["F0 (a) => (b) { b = Frob(a) }"], "Frob is not an ONNX operator"),
    ],
)
def test_a_function_that_cannot_be_expanded_is_refused(functions, cause):
    with pytest.raises(tercet.Error, match=cause):
        session(with_functions("g (float[3] x) => (float[3] y) { y = local.F0(x) }", functions))


def test_sequences_and_optionals_are_lists_and_none():
    proto = model(
        """g (seq(float[]) s, optional(float[2]) o) => (seq(float[]) t, bool has) <int64 first = {0}> {
            head = SequenceAt(s, first)
            negated = Neg(head)
            t = SequenceInsert(s, negated)
            has = OptionalHasElement(o)
        }"""
    )
    ready, items = session(proto), [np.float32([1]), np.float32([2, 3])]
    assert [i.type for i in ready.get_inputs()] == ["seq(tensor(float))", "optional(tensor(float))"]
    longer, has = ready.run(None, {"s": items})
    assert ([item.tolist() for item in longer], bool(has)) == ([[1], [2, 3], [-1]], False)
    assert not np.shares_memory(longer[0], items[0])
    with pytest.raises(tercet.InputError, match=r"SequenceAt.*out of range"):
        ready.run(None, {"s": []})


def test_an_input_can_override_an_initializer():
    ready = session(
        model("g (float[2] x, float[N] w) => (float[2] y) { m = Neg(w) y = Add(x, m) }", w=np.float32([1]))
    )
    assert [argument.name for argument in ready.get_overridable_initializers()] == ["w"]
    x = np.float32([0, 0])
    for feed, expected in [({}, [-1, -1]), ({"w": np.float32([2, 3])}, [-2, -3]), ({}, [-1, -1])]:
        assert ready.run(None, {"x": x, **feed})[0].tolist() == expected


def test_a_sparse_initializer_is_read():
    proto = model("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([7]), "w"),
        onnx.numpy_helper.from_array(np.int64([2])),
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(proto, {"x": np.zeros((2, 2), np.float32)})[0].tolist() == [[0, 0], [7, 0]]


def test_a_loop_of_no_iterations_stacks_nothing_of_the_declared_shape():
    proto = model(
        """g (float[2, 3] x, int64 n) => (float[] y) {
            last, all = Loop(n, "", x) <body = b (int64 i, bool go, float[2, 3] a)
                    => (bool on, float[2, 3] next, float[2, 3] each) {
                on = Identity(go) next = Neg(a) each = Abs(a)
            }>
            y = Transpose<perm=[1, 0, 2]>(all)
        }"""
    )
    assert run(proto, {"x": normal(2, 3), "n": np.array(0)})[0].shape == (2, 0, 3)


def test_a_body_reads_the_columns_that_were_split_into_a_sequence():
    proto = model(
        """g (float[3, 2] x) => (seq(float) y) {
            columns = SplitToSequence<axis=1, keepdims=0>(x)
            y = SequenceMap<body = b (float[] a) => (float[] r) { r = Neg(a) }>(columns)
        }"""
    )
    np.testing.assert_array_equal(run(proto, {"x": normal(3, 2)})[0], -normal(3, 2).T)
