"""scripts/check_openvino_table, on tables that have been made wrong."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "check_openvino_table"
# The script starts its workers as it was itself started, so they get this table too.
WITH_WRONG_TABLE = f"""
import os, sys
sys.path.insert(0, {str(SCRIPT.parents[1])!r})
from ov_ep import capability, conditions

def crash(site):
    os._exit(9)

rows = [row for row in capability.TABLE if "peepholes" not in getattr(row, "reason", "")]
needless, crashing = capability.Need("Cos", conditions.never, "it is feared"), capability.Need("Sin", crash, "it dies")
capability.TABLE = (*rows, needless, crashing)
exec(open({str(SCRIPT)!r}).read(), {{"__name__": "__main__", "__file__": {str(SCRIPT)!r}}})
"""


def test_it_prints_missing_rows_crashes_and_needless_rows(tmp_path):
    (wrapper := tmp_path / "wrong_table.py").write_text(WITH_WRONG_TABLE)
    command = [sys.executable, wrapper, "--probes-only", "--only", r"= (Sin|Cos|Tan)\(|peepholes"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[0].split(": ")[-1]) == (1, "4 cases, 2 faults")
    assert (lines[2], lines[3].strip()) == ("add a Need for float: y = Sin(x)", "crashed: status 9")
    assert "peepholes" in lines[4]
    assert 'relax Need("Cos", ..., "it is feared")' in result.stdout
