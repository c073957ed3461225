"""ONNX's node cases with ["openvino", "cpu"]. They must pass just as they do on the CPU provider."""

import os

import pytest
from openvino_cases import names_of_node_cases, node_case_verdict

from ov_ep import runtime

# CI's second run says so. To save time it takes a sample, and scripts/check_openvino_table takes them all.
IS_OLDEST = os.environ.get("TERCET_TEST_OLDEST_OPENVINO") == "1"
EVERY = 11 if IS_OLDEST else 1


def test_the_release_is_the_one_that_was_asked_for():
    assert runtime.release() == runtime.OLDEST_RELEASE or not IS_OLDEST
    assert runtime.release() >= runtime.OLDEST_RELEASE


@pytest.mark.filterwarnings("ignore::tercet.ProviderWarning")
def test_the_node_cases_pass_and_900_run_wholly_on_openvino():
    provider = ("openvino", {"num_of_threads": 1})
    verdicts = {name: node_case_verdict(name, provider) for name in names_of_node_cases()[::EVERY]}
    assert {name: verdict.detail for name, verdict in verdicts.items() if verdict.status == "wrong"} == {}
    assert EVERY * sum(verdict.status == "whole" for verdict in verdicts.values()) >= 900
