"""docs/gpu-results.json: its format, merging, and that only hardware writes it."""

import json
from dataclasses import replace

import pytest
from benchmarks.gpu_results import Results, speed_table
from benchmarks.gpu_settings import Settings

H100 = Settings("NVIDIA H100", "abc123")


def case(name, tercet_ms=1.0, eager_ms=2.0, compiled_ms=1.0, **others):
    times = {"tercet_ms": tercet_ms, "eager_ms": eager_ms, "compiled_ms": compiled_ms}
    return {"group": "kernels", "name": name, **times, **others}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu-results.json"


def test_each_case_is_saved_at_once_and_copied(path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy")
    Results(replace(H100, copy_to=str(folder)), path).record(case("a"))
    expected = {"gpu": "NVIDIA H100", "commit": "abc123", "cases": [case("a")], "failures": []}
    assert json.loads(path.read_text()) == json.loads((folder / path.name).read_text()) == expected
    assert list(path.parent.iterdir()) == [path]


def test_stages_merge_and_a_repeated_case_replaces_the_earlier(path):
    for row in (case("a"), case("b"), case("a", tercet_ms=0.5)):
        Results(H100, path).record(row)
    assert json.loads(path.read_text())["cases"] == [case("a", tercet_ms=0.5), case("b")]


@pytest.mark.parametrize("other", [replace(H100, commit="def456"), replace(H100, gpu="NVIDIA H200")])
def test_another_commit_or_gpu_starts_afresh(path, other):
    Results(H100, path).record(case("a"))
    Results(other, path).record(case("b"))
    saved = json.loads(path.read_text())
    assert (saved["gpu"], saved["commit"], saved["cases"]) == (other.gpu, other.commit, [case("b")])


def test_a_case_that_fails_loses_its_old_figures(path):
    failure = {"group": "kernels", "name": "a", "error": "wrong"}
    Results(H100, path).record(case("a"))
    Results(H100, path).record(failure)
    saved = json.loads(path.read_text())
    assert (saved["cases"], saved["failures"]) == ([], [failure])


def test_a_damaged_file_is_replaced(path):
    path.write_text('{"gpu": ')
    Results(H100, path).record(case("a"))
    assert Results(H100, path).cases == [case("a")]


def test_a_rehearsal_neither_reads_nor_writes_results(path, tmp_path_factory):
    Results(H100, path).record(case("a"))
    before, folder = path.read_bytes(), tmp_path_factory.mktemp("copy")
    rehearsal = Results(Settings.decode(Settings(None, H100.commit, str(folder)).encode()), path)
    rehearsal.record(case("b"))
    assert rehearsal.cases == [case("b")]
    assert path.read_bytes() == before
    assert not list(folder.iterdir())


def test_geometric_means_meet_or_miss_targets_and_leave_out_absent_peers():
    cases = [case("a", 1, 9, 0.5), case("b", 1, 1, None), case("c", 1, None, None)]
    _, eager, compiled = speed_table(cases).splitlines()
    assert eager.split()[-5:] == ["2", "3.00", "1.00", "2", "met"]
    assert compiled.split()[-5:] == ["1", "0.50", "0.50", "1", "missed"]
