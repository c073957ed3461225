"""Shared by the parity tests."""

import pytest
import support

from tercet.parity.compare import difference

on_each_provider = pytest.mark.parametrize("provider", [support.cpu, support.cuda], ids=["cpu", "cuda"])
in_each_layout = pytest.mark.parametrize("layout", support.LAYOUTS)


def assert_same(actual, expected, exact=False):
    cause = difference(actual, expected, exact)
    assert cause is None, cause
