"""One-node models, for operators whose attributes are too long to read in ONNX text."""

import numpy as np
import onnx
import support

ML = "ai.onnx.ml"


def strings(values):
    return np.array(values, object)


def type_of(value):
    if isinstance(value, dict):
        key, held = (type_of(_as_array(item)) for item in next(iter(value.items())))
        return onnx.helper.make_map_type_proto(key.tensor_type.elem_type, held)
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _as_array(item):
    return np.array(item, {str: object, int: np.int64, float: np.float32}[type(item)])


def node(name, *inputs, outputs=1, opset=None, **attributes):
    """A model of "domain.Name" and its feeds. An input of None is left out."""
    domain, _, op_type = name.rpartition(".")
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    feeds = {key: value for key, value in zip(names, inputs) if key}
    results = [f"y{i}" for i in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, results, "subject", domain=domain, **attributes)],
        "graph",
        [onnx.helper.make_value_info(key, type_of(value)) for key, value in feeds.items()],
        [onnx.ValueInfoProto(name=result) for result in results],
    )
    versions = {"": 21} | {domain: opset or {"": 21, ML: 3}.get(domain, 1)}
    imports = [onnx.helper.make_opsetid(*pair) for pair in versions.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def assert_close(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in actual] == [list(row) for row in expected]
        actual, expected = (np.array([list(row.values()) for row in rows]) for rows in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
    else:
        assert actual.tolist() == expected.tolist()


def assert_matches_ort(model, feeds):
    for actual, expected in zip(support.run(model, feeds), support.run_ort(model, feeds), strict=True):
        assert_close(actual, expected)
