import numpy as np
import pytest
import support
from openvino_harness import (
    assert_close,
    assert_matches_cpu,
    check,
    check_edges,
    integers,
    mixed_session,
    regions_of,
    watching_reruns,
)
from openvino_probes import CLAIMED, REFUSED, Probe
from support import model, normal

import tercet
from ov_ep import capability, runtime
from ov_ep.capability import Capability, Claim, Need
from ov_ep.geometry import Site
from tercet.ops import DEFINITIONS
from tercet.registry import CPU, OPENVINO

OLD_FAULTS = [
    row.reason for row in capability.TABLE if runtime.release() < (getattr(row, "fixed_in", None) or (0, 0))
]


@pytest.mark.parametrize("probe", CLAIMED, ids=str)
def test_claimed_operators_match_the_cpu_provider_on_edge_values(probe):
    session = mixed_session(probe.model)
    on_cpu = [row.reason for row in session.explain() if row.provider == CPU]
    assert not on_cpu or any(reason in " ".join(on_cpu) for reason in OLD_FAULTS)
    with watching_reruns() as reruns:
        check_edges(probe, session)
    # Besides the empty input, there must be one that OpenVINO computed.
    assert len(reruns) < len(probe.inputs)
    assert "failed" not in str(session.explain())


@pytest.mark.parametrize(("probe", "reason"), REFUSED.items(), ids=str)
def test_refused_nodes_fall_back_with_their_reason(probe, reason):
    session, feeds = mixed_session(probe.model), {"x": probe.inputs["ordinary"]}
    row = session.explain()[-1]
    assert row.provider == CPU
    assert reason in row.reason
    assert_matches_cpu(session, probe.model, feeds)


def test_every_claimed_operator_has_a_probe():
    probed = {node.op_type for probe in CLAIMED for node in probe.model.graph.node}
    named = {Claim: set(), Need: set()}
    for row in capability.TABLE:
        named[Claim if isinstance(row, Claim) else Need].update(row.operators.split())
    assert named[Need] - {capability.ANY} <= named[Claim] <= probed & set(DEFINITIONS)


def test_strict_makes_a_refusal_an_error():
    with pytest.raises(tercet.UnsupportedError, match=r"LpPool.*not in its capability table"):
        support.session(Probe("y = LpPool<kernel_shape = [2, 2]>(x)").model, "openvino")


def test_a_row_can_be_for_some_releases_and_devices():
    row = Need("Relu", lambda site: False, "reason", since=(2026, 1), fixed_in=(2026, 3), devices=("GPU",))
    assert [row.applies("Relu", (2026, number), "GPU") for number in range(4)] == [False, True, True, False]
    assert not row.applies("Relu", (2026, 2), "CPU")
    assert not row.applies("PRelu", (2026, 2), "GPU")


@pytest.mark.parametrize(
    ("devices", "is_refused"), [(["CPU"], False), (["GPU"], False), (["NPU"], True), (["NPU", "CPU"], True)]
)
def test_a_node_must_suit_every_device_that_may_run_it(devices, is_refused):
    (region,) = regions_of(mixed_session(Probe("y = Add(x, x)", "int64").model))
    reason = Capability(runtime.release(), devices).refusal(Site(region.nodes[0]))
    assert reason == ("an NPU computes integers in float16" if is_refused else None)


def test_a_limit_is_checked_again_when_the_inputs_settle_it():
    proto = model("g (float[3] x, int64[2] pads) => (y) { y = Pad(x, pads) }")
    session = support.session(proto, "openvino")
    assert_matches_cpu(session, proto, {"x": normal(3), "pads": integers(1, 2)})
    assert "negative" not in session.explain()[0].reason
    assert_matches_cpu(session, proto, {"x": normal(3), "pads": integers(-4, 2)}, reruns=True)
    assert "negative pads can crash it" in session.explain()[0].reason


@pytest.mark.parametrize(
    ("nodes", "settings"),
    [
        ("y = Tile(x, s)", [(1, 2), (2, 1), (3, 2)]),
        ("v, y = TopK(x, s)", [(1,), (3,), (2,)]),
        ("y = ReduceSum(x, s)", [(0,), (1,), (-1,)]),
        ("y = Reshape(x, s)", [(2, 6), (6, 2), (-1, 1)]),
        ("y = Pad(x, s)", [(0, 1, 1, 0), (1, 0, 0, 1), (2, 2, 0, 0)]),
        ("a, b = Split<num_outputs = 2>(s) y = Slice(x, a, b)", [(0, 2), (1, 3), (-1, 9), (0, 1)]),
        ("y = ConstantOfShape(s)", [(1, 2), (2, 1), (3, 2)]),
        ("y = Expand(x, s)", [(2, 1, 1), (3, 1, 1), (1, 3, 4)]),
    ],
)
def test_settings_may_change_from_call_to_call(nodes, settings):
    proto = model(f"g (float[3, 4] x, int64[n] s) => (y) {{ {nodes} }}")
    session = support.session(proto, "openvino")
    for setting in settings * 2:
        assert_matches_cpu(session, proto, {"x": normal(3, 4), "s": integers(*setting)})


def test_nodes_from_functions_keep_their_own_opsets():
    text = """g (float[2, 3, 4] x) => (y) {
        a = local.Old(x)
        y = ReduceMax(a, axes)
    }
    <domain: "local", opset_import: ["" : 11]>
    Old(x) => (y) { a = Softmax<axis = 1>(x) y = ReduceMax<axes = [2]>(a) }"""
    proto = model(text, axes=integers(0))
    proto.opset_import.add(domain="local", version=1)
    check(proto, x=normal(2, 3, 4))


def test_a_log_probability_near_zero_keeps_its_digits():
    proto = model("g (float[3] x) => (y) { y = LogSoftmax(x) }")
    (y,) = support.run(proto, {"x": np.array([18, 0, 0], np.float32)}, "openvino")
    np.testing.assert_allclose(y[0], -2 * np.exp(-18), rtol=1e-5)


def test_a_box_that_only_reaches_the_overlap_threshold_is_kept():
    proto = model(
        "g (float[1, 2, 4] boxes, float[1, 1, 2] scores) => (y) <int64 most = {9}, float overlap = {0.5}> "
        "{ y = NonMaxSuppression(boxes, scores, most, overlap) }"
    )
    feeds = {"boxes": np.float32([[[0, 0, 1, 2], [0, 0, 1, 1]]]), "scores": np.float32([[[0.9, 0.8]]])}
    session = support.session(proto, "openvino")
    assert session.explain()[0].provider == OPENVINO
    assert_close(session.run(None, feeds), [integers(0, 0, 0, 0, 0, 1).reshape(2, 3)])
