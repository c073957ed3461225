"""Finds the real models. Run scripts/fetch_models, then pytest -m models."""

import support
from real_models import path_of


class Pair:
    """One model on the CPU provider, without a cold operator, and on ONNX Runtime."""

    def __init__(self, name):
        self.ours, self.theirs = support.session(path_of(name)), support.ort_session(path_of(name))
        assert [row for row in self.ours.explain() if "cold" in row.reason] == []

    def run(self, feeds, their_feeds=None):
        """Both runtimes' outputs, which must agree."""
        actual, expected = self.ours.run(None, feeds), self.theirs.run(None, their_feeds or feeds)
        for output, *arrays in zip(self.ours.get_outputs(), actual, expected, strict=True):
            assert support.relative_error(*arrays) < 1e-4, output.name
        return actual, expected
