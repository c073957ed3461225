"""Models over 2 GB, whose weights are mapped and not read."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import support

ROWS, WIDTH = 1_200_000, 1024
# The second row is past 2 GB, and the third past 4 GB.
WRITTEN = {7: 1.5, 600_000: -2.0, ROWS - 1: 3.0}

# The high-water mark in /proc starts afresh with each program, and that of getrusage does not.
LOOK_UP = f"""
import re, sys, numpy, tercet
session = tercet.InferenceSession(sys.argv[1], providers=["cpu"])
session.explain()
(rows,) = session.run(None, {{"ids": numpy.array({[*WRITTEN, 8]})}})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], *rows.mean(1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files and /proc")
def test_a_table_of_5_gb_is_looked_up_without_being_read_or_copied(tmp_path):
    with (tmp_path / "table.bin").open("wb") as file:
        for row, value in WRITTEN.items():
            file.seek(row * WIDTH * 4)
            file.write(np.full(WIDTH, value, np.float32).tobytes())
    model = support.model("g (int64[n] ids) => (float[n, m] y) { y = Gather(table, ids) }")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[ROWS, WIDTH])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    output = subprocess.check_output([sys.executable, "-c", LOOK_UP, tmp_path / "model.onnx"], text=True)
    peak_kilobytes, *means = map(float, output.split())
    assert means == [*WRITTEN.values(), 0]
    assert peak_kilobytes < 600_000
