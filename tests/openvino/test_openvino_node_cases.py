"""ONNX's node cases with ["openvino", "cpu"]. They must pass just as they do on the CPU provider."""

import os

import pytest
from openvino_cases import node_case_verdicts

# The older release in CI takes every fourth case, to save time.
EVERY = int(os.environ.get("TERCET_TEST_OPENVINO_EVERY", "1"))


@pytest.mark.filterwarnings("ignore::tercet.ProviderWarning")
def test_the_node_cases_pass_and_900_run_wholly_on_openvino():
    verdicts = node_case_verdicts(EVERY)
    assert {name: verdict.detail for name, verdict in verdicts.items() if verdict.status == "wrong"} == {}
    assert EVERY * sum(verdict.status == "whole" for verdict in verdicts.values()) >= 900
