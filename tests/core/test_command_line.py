import onnx
import pytest
from support import model

from tercet.cli import main


def test_run_with_no_model_prints_placement_shapes_and_latency(capsys):
    assert main(["run", "--providers", "cpu", "--runs", "2", "--shape", "image=2,3,64,64"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for expected in (
        "pool MaxPool CPUExecutionProvider NHWC",
        "Output logits float32 [2, 10]",
        "ms of 2 runs",
    ):
        assert expected in printed


def test_run_on_the_emulator_says_that_it_is_no_gpu(capsys):
    assert main(["run", "--providers", "cuda,cpu", "--emulate", "--runs", "1"]) == 0
    printed = capsys.readouterr().out
    assert "9 on CUDAExecutionProvider" in printed
    assert "emulator, not a GPU" in printed


def test_run_takes_a_file(tmp_path, capsys):
    onnx.save(
        model("g (float[N, 3] x, int64[1] i) => (float[N, 1] y) { y = Gather<axis=1>(x, i) }"),
        tmp_path / "m.onnx",
    )
    assert main(["run", str(tmp_path / "m.onnx"), "--providers", "cpu", "--runs", "1"]) == 0
    assert "Output y float32 [1, 1]" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["--providers", "gpu"], "unknown provider"),
        (["--shape", "picture=1"], "picture"),
        (["--shape", "image=1,3,9,9"], "must have shape"),
    ],
)
def test_an_error_is_one_message_and_exit_code_1(arguments, cause, capsys):
    assert main(["run", *arguments]) == 1
    message = capsys.readouterr().err
    assert message.startswith("error: ")
    assert cause in message


def test_run_describes_an_output_that_is_no_tensor(tmp_path, capsys):
    onnx.save(model("g (float[3] x) => (seq(float) y) { y = SplitToSequence(x) }"), tmp_path / "m.onnx")
    assert main(["run", str(tmp_path / "m.onnx"), "--providers", "cpu", "--runs", "1"]) == 0
    assert "Output y seq(tensor(float)) length 3" in " ".join(capsys.readouterr().out.split())
