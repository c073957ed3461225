"""Judges a probe or one of ONNX's node cases on ["openvino", "cpu"]."""

import sys
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "onnx_suite"))

import node_cases
from openvino_harness import check_edges, mixed_session, watching_reruns

import tercet
from tercet.registry import OPENVINO


class Verdict(NamedTuple):
    # "whole" if OpenVINO computed all of it, "mixed" if it is right otherwise, "failed" if OpenVINO raised an
    # error and the CPU provider stepped in, and else "wrong".
    status: str
    detail: str = ""
    reasons: tuple[str, ...] = ()


def names_of_node_cases():
    """Those that pass on the CPU provider."""
    return [name for name in node_cases.all_cases() if not node_cases.is_excepted(name)]


def _verdict(run, allowed_reruns=0):
    try:
        with watching_reruns() as reruns:
            rows = run().explain()
    except (AssertionError, tercet.Error) as error:
        return Verdict("wrong", " ".join(str(error).split())[:300])
    if failure := next((row.reason for row in rows if "OpenVINO failed" in row.reason), None):
        return Verdict("failed", failure)
    is_whole = {row.provider for row in rows} - {None} == {OPENVINO} and len(reruns) <= allowed_reruns
    return Verdict("whole" if is_whole else "mixed", reasons=tuple({row.reason for row in rows}))


def node_case_verdict(name, provider):
    return _verdict(lambda: node_cases.check(node_cases.all_cases()[name], [provider, "cpu"]))


def probe_verdict(probe, options):
    def run():
        session = mixed_session(probe.model, **options)
        check_edges(probe, session)
        return session

    return _verdict(run, allowed_reruns=len(probe.inputs) - 1)
