"""ONNX's own node cases for the matrix's operators."""

import importlib

import numpy as np
import onnx
import pytest
import support
from onnx.backend.test.case import node
from parity_support import assert_same, in_each_layout, on_each_provider

from tercet import dtypes, parity
from tercet.parity.loops import evaluate


def collect():
    """Importing an operator's module registers its cases. Collecting those of all operators is slow."""
    for op_type in parity.OPERATORS:
        importlib.import_module(f"{node.__name__}.{op_type.lower()}")
    graphs = ((case, case.model.graph.node) for case in node._NodeTestCases)
    return {
        case.name: case for case, nodes in graphs if len(nodes) == 1 and nodes[0].op_type in parity.OPERATORS
    }


CASES = collect()
# It counts the overhang past the padding, which PyTorch, ONNX Runtime and OpenVINO do not.
DISAGREES = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
AGREEING = [name for name in CASES if name != DISAGREES]
# The loops take seconds over larger inputs.
SMALL = [name for name in AGREEING if CASES[name].data_sets[0][0][0].size < 10_000]


def feeds_of(case):
    return {value.name: array for value, array in zip(case.model.graph.input, case.data_sets[0][0])}


def assert_as_published(outputs, case):
    for actual, expected in zip(outputs, case.data_sets[0][1]):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype in dtypes.FLOATS:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), case.rtol, case.atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES.values()} == set(parity.OPERATORS)


@on_each_provider
@in_each_layout
@pytest.mark.parametrize("name", AGREEING)
def test_node_case(name, layout, provider):
    case = CASES[name]
    assert_as_published(support.run(case.model, feeds_of(case), provider(layout)), case)


@pytest.mark.parametrize("name", SMALL)
def test_loops_pass_the_node_case(name):
    case = CASES[name]
    (proto,) = case.model.graph.node
    given = {a.name: a.s.decode() if a.s else onnx.helper.get_attribute_value(a) for a in proto.attribute}
    opset = case.model.opset_import[0].version
    assert_as_published(evaluate(proto.op_type, opset, case.data_sets[0][0], given), case)


@on_each_provider
def test_ceil_overhang_follows_onnx_runtime_and_not_the_node_case(provider):
    case = CASES[DISAGREES]
    outputs = support.run(case.model, feeds_of(case), provider())
    assert_same(outputs, support.run_ort(case.model, feeds_of(case)))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_as_published(outputs, case)
