import subprocess
import sys

import pytest

from tercet.cache import cached, toolchain_digest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TERCET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_for_each_key(folder):
    assert [cached(key, lambda v=value: v) for key, value in (("a", b"1"), ("a", b"2"), ("b", b"3"))] == [
        b"1",
        b"1",
        b"3",
    ]


@pytest.mark.parametrize("damage", [lambda raw: raw[:-1], lambda raw: b"", lambda raw: raw[:-1] + b"!"])
def test_a_damaged_entry_is_built_again(folder, damage):
    cached("key", lambda: b"old code")
    (entry,) = (folder / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cached("key", lambda: b"new code"), cached("key", lambda: b"unused")] == [b"new code"] * 2


def test_a_cache_that_cannot_be_written_still_gives_the_code(folder):
    folder.write_text("a file is in the way")
    assert cached("key", lambda: b"code") == b"code"


def test_an_edit_to_any_source_changes_the_key(tmp_path):
    (tmp_path / "helper.py").write_text("a = 1")
    before = toolchain_digest.__wrapped__((tmp_path,), ())
    (tmp_path / "helper.py").write_text("a = 2")
    assert toolchain_digest.__wrapped__((tmp_path,), ()) != before


def test_a_warm_start_imports_no_compiler_and_no_peer():
    program = (
        "import sys; from tercet.cli import main; main(['run', '--providers', 'cpu', '--runs', '1']);"
        "print([name for name in ('numba', 'onnxruntime', 'torch', 'openvino') if name in sys.modules])"
    )
    for _ in range(2):
        finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert finished.stdout.splitlines()[-1] == "[]"
