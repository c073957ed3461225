"""ONNX's node cases with ["cuda", "cpu"]: a seeded sample is run, and all are placed. `cuda_cases.py` runs all."""

import zlib
from collections import Counter

import pytest
from cuda_cases import FAILED, PROVIDERS, WHOLLY, outcome, placement
from node_cases import all_cases, is_excepted

import tercet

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
