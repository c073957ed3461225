"""Runs a model on OpenVINO beside the CPU provider, and tells which of the two did the work."""

import contextlib
from unittest import mock

import numpy as np
import support

import tercet
from ov_ep.region import _Runner


def mixed_session(proto, **options):
    return tercet.InferenceSession(proto, providers=[("openvino", options), "cpu"])


def without_reruns():
    """Inside, a region that turns to the CPU provider fails the test."""

    def fail(runner):
        raise AssertionError("the region ran on the CPU provider")

    return mock.patch.object(_Runner, "on_cpu", property(fail))


def assert_matches_cpu(session, proto, feeds, reruns=False):
    with contextlib.nullcontext() if reruns else without_reruns():
        results = session.run(None, feeds)
    for actual, expected in zip(results, support.run(proto, feeds), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def check(proto, reruns=False, **feeds):
    """Every node must be claimed."""
    assert_matches_cpu(support.session(proto, "openvino"), proto, feeds, reruns)


def floats(*values):
    return np.array(values, np.float32)


def integers(*values):
    return np.array(values, np.int64)
