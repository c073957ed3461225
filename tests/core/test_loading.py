import os

import numpy as np
import onnx
import pytest
from support import model, normal, run

import tercet

ADD = "g (float[3] x) => (float[3] y) { y = Add(x, w) }"


def save_external(folder, proto, location="weights.bin", **options):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0, **options)
    return path


def with_location(path, location):
    proto = onnx.load(path, load_external_data=False)
    next(e for e in proto.graph.initializer[0].external_data if e.key == "location").value = location
    path.write_bytes(proto.SerializeToString())
    return path


def test_a_path_bytes_and_a_proto_load_alike(tmp_path):
    proto, x = model(ADD, w=normal(3, seed=1)), normal(3)
    path = tmp_path / "modèle with spaces.onnx"
    onnx.save(proto, path)
    before = proto.SerializeToString()
    for source in (path, str(path), before, proto):
        np.testing.assert_array_equal(run(source, {"x": x})[0], x + normal(3, seed=1))
    assert proto.SerializeToString() == before


def test_external_data_is_found_beside_the_model(tmp_path):
    path = save_external(tmp_path / "a b", model(ADD, w=np.float32([1, 2, 3])))
    assert run(path, {"x": np.ones(3, np.float32)})[0].tolist() == [2, 3, 4]


def test_a_hugging_face_cache_of_symlinks_loads(tmp_path):
    save_external(tmp_path / "blobs", model(ADD, w=np.float32([1, 2, 3])))
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / f"hash-{len(name)}")
        (tmp_path / "snapshot" / name).symlink_to(blob)
    assert run(tmp_path / "snapshot" / "model.onnx", {"x": np.zeros(3, np.float32)})[0].tolist() == [1, 2, 3]


def test_a_file_for_each_tensor_does_not_use_up_descriptors(tmp_path):
    weights = {f"w{i}": np.full(1 << 18, i, np.float32) for i in range(40)}
    proto = model(
        f"g (float[N] x) => (float[?] y) {{ y = Concat<axis=0>(x, {', '.join(weights)}) }}", **weights
    )
    path = save_external(tmp_path, proto, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    session = tercet.InferenceSession(path, providers=["cpu"])
    assert len(os.listdir("/dev/fd")) <= before + 16
    assert session.run(None, {"x": normal(0)})[0][:: 1 << 18].tolist() == list(range(40))


@pytest.mark.parametrize("location", ["../secret.bin", "/secret.bin", "a/../../secret.bin", "..\\secret.bin"])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    (tmp_path / "secret.bin").write_bytes(bytes(12))
    path = with_location(save_external(tmp_path / "m", model(ADD, w=normal(3))), location)
    with pytest.raises(tercet.ModelError, match="outside the model's folder"):
        run(path, {})


def test_missing_short_or_unreachable_external_data_is_named(tmp_path):
    path = save_external(tmp_path, model(ADD, w=normal(3)))
    with pytest.raises(tercet.ModelError, match="pass the model's path"):
        run(path.read_bytes(), {})
    (tmp_path / "weights.bin").write_bytes(bytes(5))
    with pytest.raises(tercet.ModelError, match=r"'weights.bin' has 5 bytes.*truncated"):
        run(path, {})
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tercet.ModelError, match=r"'weights.bin' is missing"):
        run(path, {})


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tercet.ModelError, match=r"absent\.onnx.*No such file"):
        run(tmp_path / "absent.onnx", {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"\xef\xbb\xbf<!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (model(ADD, w=normal(3)).SerializeToString()[:-20], "truncated"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tercet.ModelError, match=rf"m\.onnx.*{cause}"):
        run(tmp_path / "m.onnx", {})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("[n] y = Add(x, ghost)", "Add node 'n' reads 'ghost'"),
        ("z = Relu(x)", "nothing defines the output 'y'"),
        ("[n] y = Relu(x, x)", "Relu node 'n'.*2 inputs"),
        ("[n] y = Relu<slope=1>(x)", "no attribute 'slope'"),
        ("[n] y = LeakyRelu<alpha=[1]>(x)", "alpha must be of type FLOAT"),
        ("[n] y = Concat(x)", "axis is missing"),
        ("i = Cast<to=7>(x) [n] y = Add(x, i)", r"Add node 'n'.*tensor\(int64\)"),
    ],
)
def test_an_invalid_graph_is_refused_at_load(body, cause):
    with pytest.raises(tercet.ModelError, match=cause):
        tercet.InferenceSession(model(f"g (float[3] x) => (float[3] y) {{ {body} }}"))


def test_weights_that_are_too_short_are_refused():
    proto = model(ADD, w=normal(3))
    proto.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(tercet.ModelError, match="initializer 'w'"):
        tercet.InferenceSession(proto)


def test_every_unsupported_operator_is_listed_at_once():
    proto = model("g (float[3] x) => (float[3] y) { [a] t = Frob(x) [b] u = Frob(t) [c] y = acme.Twist(u) }")
    proto.opset_import.add(domain="acme", version=1)
    with pytest.raises(tercet.UnsupportedError, match=r"(?s)Frob node 'a' and 1 more.*acme\.Twist"):
        tercet.InferenceSession(proto)


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(tercet.UnsupportedError, match="opset 99"):
        tercet.InferenceSession(model(ADD, opset=99, w=normal(3)))


def test_the_quirks_of_real_files_are_tolerated():
    proto = model(
        """g (float[n, n] x, float[2] z, float[1] w) => (float[7] y) {
            y = Add(s, w)
            c = Constant<value = float[1] {2}>()
            s = Mul(x, c)
            unused = Frob(z)
        }""",
        w=np.float32([1]),
    )
    proto.opset_import.add(domain="never.used", version=1)
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_value = -1
    session = tercet.InferenceSession(proto)
    assert [(i.name, i.shape) for i in session.get_inputs()] == [("x", ["n", "n"]), ("z", [None])]
    np.testing.assert_array_equal(
        session.run(None, {"x": normal(2, 3), "z": normal(0)})[0], normal(2, 3) * 2 + 1
    )


def test_an_input_that_is_also_an_untyped_output_keeps_its_type():
    assert run(model("g (float[1] x) => (x) {}"), {"x": np.float32([3])})[0].tolist() == [3]
