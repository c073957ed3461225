import numpy as np
import support
from openvino_harness import assert_matches_cpu, integers, mixed_session, regions_of
from support import model, normal

from cpu_ep import records
from cpu_ep.workers import WORKERS
from tercet.registry import CPU, OPENVINO

LARGE = {"x": normal(1, 16, 32, 32)}


def network(nodes):
    text = f"g (float[1, 16, 32, 32] x) => (y) {{ {nodes} }}"
    return model(text.replace("Conv", "Conv<pads = [1, 1, 1, 1]>"), w=normal(16, 16, 3, 3) / 12)


def providers_of(session):
    return [row.provider for row in session.explain()]


def test_regions_alternate_with_the_cpu_provider():
    proto = network("a = Conv(x, w) b = LpPool<kernel_shape = [1, 1]>(a) c = Add(a, b) y = Conv(c, w)")
    session = mixed_session(proto)
    assert providers_of(session) == [OPENVINO, CPU, OPENVINO, OPENVINO]
    assert_matches_cpu(session, proto, LARGE)


def test_parallel_branches_share_a_region():
    pool = "LpPool<kernel_shape = [1, 1]>"
    proto = network(f"a = Conv(x, w) b = {pool}(a) c = Conv(a, w) d = {pool}(c) e = Add(b, d) y = Conv(e, w)")
    session = mixed_session(proto)
    assert [len(region.nodes) for region in regions_of(session)] == [2, 2]
    assert_matches_cpu(session, proto, LARGE)


def test_a_small_region_stays_on_the_cpu_unless_it_has_no_boundary():
    proto = network("a = Conv(x, w) b = LpPool<kernel_shape = [1, 1]>(a) y = Neg(b)")
    session = mixed_session(proto)
    assert providers_of(session) == [OPENVINO, CPU, CPU]
    assert "too small to pay for its boundary" in session.explain()[2].reason
    assert len(session._executor.compiled) == 2
    assert_matches_cpu(session, proto, LARGE)
    assert providers_of(mixed_session(network("y = Neg(x)"))) == [OPENVINO]


LOOP = """y = Loop<body = b (int64 i, bool go, float[1, 16, 32, 32] s) => (bool on, t) {
    on = Identity(go)
    t = If<then_branch = p () => (u) { u = Conv(s, w) }, else_branch = q () => (v) { v = Add(s, x) }>(go)
}>(trips, "", x)"""


def loop():
    proto = network(LOOP)
    proto.graph.initializer.extend(model("g () => (y) <int64 trips = {3}> {}").graph.initializer)
    return proto


def test_a_body_in_a_body_is_claimed_and_reads_outer_values():
    session = mixed_session(loop())
    placed = {row.op_type: row.provider for row in session.explain()}
    assert (placed["Conv"], placed["Identity"], placed["Add"]) == (OPENVINO, CPU, CPU)
    assert_matches_cpu(session, loop(), LARGE)


def test_under_strict_a_small_region_stays_where_there_is_no_other_provider():
    session = support.session(loop(), "openvino")
    assert {row.provider for row in session.explain() if row.op_type in ("Identity", "Add")} == {OPENVINO}
    assert_matches_cpu(session, loop(), LARGE)


def test_shape_and_token_arithmetic_stays_in_one_region():
    proto = model(
        """g (int64[n, length] mask) => (y) <int64 one = {1}, int64 zero = {0}, int64[1] rest = {-1}> {
            shape = Shape(mask)
            length = Gather(shape, one)
            steps = Range(zero, length, one)
            counts = CumSum(mask, one)
            positions = Mul(counts, mask)
            shifted = Add(positions, steps)
            rows = Gather(table, shifted)
            batch = Shape<end = 1>(mask)
            target = Concat<axis = 0>(batch, rest)
            y = Reshape(rows, target)
        }""",
        table=normal(16, 3),
    )
    session = support.session(proto, "openvino")
    assert len(session._executor.compiled) == 1
    for mask in (np.ones((2, 5), np.int64), integers(0, 1, 1)[None], np.ones((3, 7), np.int64)):
        assert_matches_cpu(session, proto, {"mask": mask})


def test_the_cpu_workers_are_told_to_rest_while_openvino_runs():
    session = mixed_session(network("a = LpPool<kernel_shape = [3, 3]>(x) y = Conv(a, w)"))
    WORKERS._words[records.POOL_RESTING] = 0
    session.run(None, LARGE)
    assert WORKERS._words[records.POOL_RESTING] == 1
