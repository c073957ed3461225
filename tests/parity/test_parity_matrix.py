"""Every cell of the matrix. Select some with, for example, -k "cuda and MaxPool and NHWC"."""

import pytest
import support
from parity_support import in_each_layout

from tercet import dtypes, parity


@in_each_layout
@pytest.mark.parametrize("case", parity.CASES, ids=repr)
def test_cpu_agrees_with_the_loops(case, layout):
    cell = parity.check(case, "cpu", layout)
    assert cell.status == "passed", cell.cause


@in_each_layout
@pytest.mark.parametrize("case", [case for case in parity.CASES if case.dtype != dtypes.STRING], ids=repr)
def test_cuda_agrees_with_the_host(case, layout):
    cell = parity.check(case, support.cuda(), layout)
    assert cell.status == "passed", cell.cause
