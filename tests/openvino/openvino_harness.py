"""Runs a model on OpenVINO beside the CPU provider, and tells which of the two did the work."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import support

import tercet
from ov_ep.region import _Runner
from tercet.registry import OPENVINO


def mixed_session(proto, **options):
    return tercet.InferenceSession(proto, providers=[("openvino", options), "cpu"])


def regions_of(session):
    """OpenVINO's regions in the model's own graph."""
    return [region for region, _ in session._executor.compiled if region.provider.name == OPENVINO]


@contextlib.contextmanager
def watching_reruns():
    """Yields a list of the regions that turn to the CPU provider."""
    reruns, on_cpu = [], _Runner.on_cpu

    def recording(runner, arrays):
        if len(runner.region.shape_nodes) < len(runner.region.nodes):
            reruns.append(runner.region)
        return on_cpu(runner, arrays)

    with mock.patch.object(_Runner, "on_cpu", recording):
        yield reruns


@contextlib.contextmanager
def without_reruns():
    with watching_reruns() as reruns:
        yield
    assert [region.fallback or "a guard failed" for region in reruns] == []


def assert_close(results, expected_results, scale=1.0):
    """`scale` is the size of the terms that a result is summed from."""
    for actual, expected in zip(results, expected_results, strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * scale, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def assert_matches_cpu(session, proto, feeds, reruns=False):
    with contextlib.nullcontext() if reruns else without_reruns():
        results = session.run(None, feeds)
    assert_close(results, support.run(proto, feeds))


def check(proto, reruns=False, **feeds):
    """Every node must be claimed."""
    assert_matches_cpu(support.session(proto, "openvino"), proto, feeds, reruns)


def check_edges(probe, session):
    """Each of the probe's inputs gives the CPU provider's result or its error."""
    reference = support.session(probe.model)
    for name, x in probe.inputs.items():
        try:
            expected = reference.run(None, {"x": x})
        except tercet.InputError as error:
            with pytest.raises(tercet.InputError) as caught:
                session.run(None, {"x": x})
            assert str(caught.value) == str(error)
            continue
        try:
            assert_close(session.run(None, {"x": x}), expected, {"wide": 30, "large": 1e6}.get(name, 1))
        except AssertionError as error:
            raise AssertionError(f"on {name} values: {error}") from None


def floats(*values):
    return np.array(values, np.float32)


def integers(*values):
    return np.array(values, np.int64)
