"""ONNX's node cases, through `tercet.backend`, on the CPU provider."""

import unittest
import zlib

import numpy as np
import onnx
import onnx.backend.test
import pytest
from node_cases import all_cases, check, is_excepted
from support import normal

import tercet.backend

# Collecting the cases takes seconds, so they are shared out only once a test runs.
SHARES = 16


@pytest.mark.parametrize("share", range(SHARES))
def test_the_node_cases_pass(share):
    cases = {name: case for name, case in all_cases().items() if zlib.crc32(name.encode()) % SHARES == share}
    failures = {}
    for name, case in cases.items():
        try:
            check(case)
        except (AssertionError, tercet.Error) as error:
            failures[name] = error
    listed = {name for name in cases if is_excepted(name)}
    assert len(cases) > 100
    assert {name: str(error)[:300] for name, error in failures.items() if name not in listed} == {}
    assert {name for name, error in failures.items() if isinstance(error, AssertionError)} == listed


def test_float16_attention_is_closer_to_the_exact_result_than_its_node_case():
    case = all_cases()["test_attention_4d_causal_fp16"]
    inputs, (expected,) = case.data_sets[0]
    q, k, v = (array.astype(np.float64) for array in inputs)
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])))
    exact = weights / weights.sum(-1, keepdims=True) @ v
    (ours,) = tercet.backend.run_model(case.model, inputs)
    assert np.linalg.norm(ours - exact) < np.linalg.norm(expected - exact)


def test_the_standard_runner_drives_the_backend():
    all_cases()
    runner = onnx.backend.test.BackendTest(tercet.backend.backend_for(["cpu"]), __name__)
    names = ["test_relu_cpu", "test_if_seq_cpu", "test_string_concat_cpu"]
    result = unittest.TestResult()
    unittest.TestSuite(map(runner.test_cases["OnnxBackendNodeModelTest"], names)).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])


def test_the_backend_runs_a_single_node():
    (y,) = tercet.backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [normal(3)])
    np.testing.assert_array_equal(y, -normal(3))
