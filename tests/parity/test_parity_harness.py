"""The matrix notices what it is there to notice, and says so."""

import argparse
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import support

import tercet
from cpu_ep.provider import CpuProvider
from gpu_ep.provider import CudaProvider
from tercet import parity
from tercet.parity import command, runner
from tercet.parity.cases.pooling import argmax, global_average
from tercet.parity.cases.scatter import nd
from tercet.parity.cases.types import BF16, F16, F32, F64, STRING
from tercet.parity.compare import difference
from tercet.parity.graphs import build

POOL = argmax(22, F32, (2, 3, 7, 8), (3, 3), strides=(2, 2), pads=(1, 1, 1, 1))


def plant(monkeypatch, provider_class, fault):
    """After each run on that provider, `fault` gets the region's inputs and outputs."""
    original = provider_class.compile

    def compile_with_fault(self, region):
        run = original(self, region)

        def run_with_fault(inputs):
            outputs = run(inputs)
            fault(inputs, outputs)
            return outputs

        return run_with_fault

    monkeypatch.setattr(provider_class, "compile", compile_with_fault)


def nudge_one_value(inputs, outputs):
    outputs[0].flat[5] = np.nextafter(outputs[0].flat[5], np.inf)


def nudge_one_index(inputs, outputs):
    outputs[1].flat[5] += 1


def write_to_input(inputs, outputs):
    inputs[0].flat[0] += 1


def crash(inputs, outputs):
    raise ZeroDivisionError("planted")


def run_command(capsys, *words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.main(parser.parse_args(words)), capsys.readouterr()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (nudge_one_value, "against the plain loops, output 0 differs in 1 of 96 elements"),
        (nudge_one_index, "against the plain loops, output 1 differs in 1 of 96 elements"),
        (write_to_input, "the run changed its inputs"),
        (crash, "ZeroDivisionError: planted"),
    ],
)
def test_a_planted_fault_fails_the_cell(monkeypatch, fault, cause):
    plant(monkeypatch, CpuProvider, fault)
    report = parity.run(["cpu"], cases=[POOL])
    assert not report.ok
    assert [cell.cause[: len(cause)] for cell in report.failures] == [cause, cause]
    assert POOL.name in str(report) and cause in str(report) and "0/1, 1 FAILED" in str(report)


def test_cuda_is_compared_with_the_cpu_provider(monkeypatch):
    plant(monkeypatch, CpuProvider, nudge_one_value)
    cell = parity.check(POOL, support.cuda(), "NHWC")
    assert cell.status == "failed"
    assert cell.cause.startswith("against the CPU provider") and "loops agree with this cell" in cell.cause


def test_a_cuda_cell_that_falls_back_fails(monkeypatch):
    monkeypatch.setattr(CudaProvider, "supports", lambda self, node: "planted refusal")
    cell = parity.check(POOL, support.cuda(), "NCHW")
    assert cell.status == "failed"
    assert "MaxPool fell back to CPUExecutionProvider" in cell.cause and "planted refusal" in cell.cause


def test_a_cell_in_the_wrong_layout_fails(monkeypatch):
    monkeypatch.setattr(CpuProvider, "layout_for", lambda self, node: "NCHW")
    assert parity.check(POOL, "cpu", "NHWC").cause == "ran in NCHW, not in NHWC"


def test_a_cell_that_converts_its_input_fails(monkeypatch):
    monkeypatch.setattr(runner, "build", lambda case, layout: build(case, "NCHW"))
    assert parity.check(POOL, "cpu", "NHWC").cause == "the input was converted to NHWC first"


def test_openvino_may_decline_but_the_fallback_must_be_right(monkeypatch):
    provider = pytest.importorskip("ov_ep.provider").OpenVinoProvider
    monkeypatch.setattr(provider, "supports", lambda self, node: "planted refusal")
    report = parity.run(["openvino"], cases=[POOL])
    assert report.ok and "0/1, 1 declined" in str(report)
    assert all(cell.status == "declined" and "planted refusal" in cell.cause for cell in report.cells)
    plant(monkeypatch, CpuProvider, nudge_one_value)
    assert len(parity.run(["openvino"], cases=[POOL]).failures) == 2


def test_channels_last_cells_feed_channels_last():
    graph = build(POOL, "NHWC")
    op_types = [node.op_type for node in graph.model.graph.node]
    assert op_types == ["Transpose", "MaxPool", "Transpose", "Transpose"]
    assert [(x.shape, x.flags.c_contiguous) for x in graph.feeds.values()] == [((2, 7, 8, 3), True)]


def test_cuda_on_the_emulator_is_labelled_so_and_has_no_string_cells():
    report = parity.run(["cpu"], emulate=True, cases=[POOL, nd(13, STRING, (3, 4), (5, 2))])
    assert report.ok, report
    assert str(report).splitlines()[:3] == [
        "operator   cpu NCHW  cpu NHWC  cuda emulator NCHW  cuda emulator NHWC  dtypes",
        "MaxPool    1/1       1/1       1/1                 1/1                 float32",
        "ScatterND  1/1       1/1       -                   -                   string",
    ]


def test_a_failing_type_gets_a_row_of_its_own():
    good = parity.Cell("a", "MaxPool", "float32", "cpu", "NCHW", "passed")
    cells = [good, replace(good, dtype="int8", status="failed", cause="why"), replace(good, dtype="float16")]
    assert str(parity.Report(cells)).splitlines()[1:3] == [
        "MaxPool   2/2            float32 float16",
        "MaxPool   0/1, 1 FAILED  int8",
    ]


def test_a_case_does_not_depend_on_other_rows():
    first, second = (global_average(22, F32, (2, 3, 4)) for _ in range(2))
    np.testing.assert_array_equal(first.arrays[0], second.arrays[0])


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [(BF16, 2**-7, 2**-6), (F16, 2**-10, 2**-9), (F32, 1e-6, 2e-5), (F64, 1e-14, 1e-12)],
)
def test_tolerances_are_tight(dtype, near, far):
    one, close, distant = ([np.array([1 + step], dtype)] for step in (0, near, far))
    assert difference(close, one) is None
    assert difference(distant, one) and difference(close, one, exact=True)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.array([np.nan]), np.array([1.0])),
        (np.array([1.0]), np.array([np.nan])),
        (np.array([-1e308]), np.array([-np.inf])),
        (np.array([2**62 + 1]), np.array([2**62])),
        (np.array([1.0], np.float32), np.array([1.0])),
        (np.zeros((1, 2)), np.zeros((2,))),
        (np.array(1.0), np.array(2.0)),
    ],
)
def test_results_that_differ_are_told_apart(actual, expected):
    assert difference([actual], [expected])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"operators": ["Conv"]}, "no operator 'Conv'; it has MaxPool"),
        ({"operators": "MaxPool"}, "must be a list"),
        ({"providers": ["cdua"]}, "unknown provider"),
        ({"providers": "cpu"}, "must be a list"),
        ({"providers": ["cpu", "CoreMLExecutionProvider"]}, "cannot be used"),
    ],
)
def test_a_bad_request_is_an_error(arguments, message):
    with pytest.raises(tercet.Error, match=message):
        parity.run(**arguments)


def test_default_providers_are_those_that_work_here():
    report = parity.run(cases=[POOL])
    usable = {name.removesuffix("ExecutionProvider").lower() for name in tercet.get_available_providers()}
    assert {cell.provider for cell in report.cells} == usable


def test_command_prints_the_matrix(capsys):
    code, printed = run_command(capsys, "--providers", "cpu", "--operators", "globalmaxpool")
    assert (code, printed.err) == (0, "")
    assert printed.out.startswith("operator ") and printed.out.endswith("0 declined, 0 failed\n")
    assert "GlobalMaxPool22" not in printed.out


def test_command_lists_every_cell_and_shows_progress_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, printed = run_command(
        capsys, "--providers", "cpu", "--operators", "GlobalMaxPool,GlobalLpPool", "--verbose"
    )
    names = [case.name for case in parity.CASES if case.op_type in ("GlobalMaxPool", "GlobalLpPool")]
    assert all(f"cpu NHWC  {name}\n" in printed.out for name in names)
    assert f"1/{2 * len(names)} cells" in printed.err


def test_command_exits_with_1_on_a_failure(capsys, monkeypatch):
    plant(monkeypatch, CpuProvider, crash)
    code, printed = run_command(capsys, "--providers", "cpu", "--operators", "GlobalMaxPool", "--json")
    report = json.loads(printed.out)
    assert (code, report["ok"]) == (1, False)
    assert {(cell["status"], cell["cause"]) for cell in report["cells"]} == {
        ("failed", "ZeroDivisionError: planted")
    }
