"""ONNX's node cases with ["cuda", "cpu"]: a seeded sample is run, and all are placed. `cuda_cases.py` runs all."""

import zlib
from collections import Counter

import numpy as np
import pytest
from cuda_cases import FAILED, FUSED_ATTENTION_CASES, PROVIDERS, ROUNDED_LESS, WHOLLY, outcome, placement
from node_cases import all_cases, is_excepted
from support import ON_HARDWARE

import tercet
from tercet.backend import backend_for

# The sample is the cases whose names hash to the first few of these shares.
SHARES, SAMPLED = 128, 4


@pytest.mark.parametrize("share", range(SAMPLED))
def test_a_sample_of_the_node_cases_passes(share):
    cases = [case for name, case in all_cases().items() if zlib.crc32(name.encode()) % SHARES == share]
    outcomes = {case.name: outcome(case) for case in cases}
    assert {name: cause for name, (kind, cause) in outcomes.items() if kind == FAILED} == {}
    assert sum(kind == WHOLLY for kind, _ in outcomes.values()) > len(cases) / 2


def test_most_node_cases_are_placed_wholly_on_cuda():
    places = Counter(
        placement(tercet.InferenceSession(case.model, providers=PROVIDERS))
        for name, case in all_cases().items()
        if not is_excepted(name)
    )
    assert places[WHOLLY] >= 1950


@pytest.mark.parametrize("name", FUSED_ATTENTION_CASES)
def test_fused_float16_attention_is_closer_to_the_exact_result_than_its_node_case(name):
    case = all_cases()[name]
    inputs, expected = case.data_sets[0]
    q, k, v, mask, past_k, past_v = (array.astype(np.float64) for array in inputs)
    k, v = (
        np.concatenate(pair, 2).repeat(q.shape[1] // k.shape[1], 1) for pair in ((past_k, k), (past_v, v))
    )
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1]) + mask)
    exact = weights / weights.sum(-1, keepdims=True) @ v
    y, *present = backend_for(PROVIDERS).prepare(case.model).run(list(inputs))
    assert np.linalg.norm(y - exact) < np.linalg.norm(expected[0] - exact)
    np.testing.assert_array_equal(present, expected[1:])
    # If the emulator passes the case itself, it must come off the list.
    assert ON_HARDWARE or outcome(case)[0] == ROUNDED_LESS
