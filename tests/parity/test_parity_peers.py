"""The plain loops against other implementations, wherever those are right."""

import numpy as np
import pytest
import support
from onnx.reference import ReferenceEvaluator
from parity_support import assert_same

from tercet import dtypes, parity
from tercet.parity.cases.types import BF16, C64, C128, F16, F32, F64, NARROW, STRING
from tercet.parity.graphs import build

POOLS = ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
MISSING_VERSIONS = {
    ("AveragePool", 1),
    ("LpPool", 1),
    ("GlobalLpPool", 1),
    ("GlobalLpPool", 22),
    ("RoiAlign", 22),
}


def is_finite(array):
    return array.dtype not in dtypes.FLOATS or np.isfinite(array.astype(np.float64)).all()


def lacks_type(case):
    if case.op_type == "GridSample":
        floats = (F16, F32, F64) if case.opset >= 20 else (F16, F32)
        return case.dtype not in floats or (case.dtype == F64) != (case.inputs[1].dtype == F64)
    lacking = {"TensorScatter": STRING, "MaxUnpool": F64, **dict.fromkeys(POOLS[1:], F64)}
    return case.dtype in (
        BF16,
        C64,
        C128,
        *NARROW,
        *[lacking[name] for name in lacking if name == case.op_type],
    )


def compares_values(case):
    return case.op_type.endswith("MaxPool") or case.attributes.get("reduction") in ("min", "max")


def pads_a_whole_kernel(case):
    kernel = case.attributes.get("kernel_shape", ())
    return any(pad >= size for pad, size in zip(case.attributes.get("pads", ()), 2 * kernel))


def pads_the_same(case):
    return case.attributes.get("auto_pad", "").startswith("SAME")


def is_cubic_volume(case):
    return case.attributes.get("mode") == "cubic" and len(case.inputs[0].shape) == 5


def samples_an_inverted_box_adaptively(case):
    if case.op_type != "RoiAlign" or case.attributes.get("sampling_ratio"):
        return False
    return (case.arrays[1][:, 2:] < case.arrays[1][:, :2]).any()


# Where ONNX Runtime 1.32's CPU provider is no oracle, and why.
ORT_GAPS = {
    "has no kernel for this version": lambda c: (c.op_type, c.opset) in MISSING_VERSIONS or c.opset >= 29,
    "has no kernel for this type": lacks_type,
    "cannot load float16 below opset 6": lambda c: c.dtype == F16 and c.opset < 6,
    "refuses float16 reductions": lambda c: c.dtype == F16 and "reduction" in c.attributes,
    "has no cubic mode for volumes": is_cubic_volume,
    "refuses a tensor without channels": lambda c: c.op_type in POOLS and c.inputs[0].shape[1] == 0,
    "refuses a pad as large as the kernel": pads_a_whole_kernel,
    "leaves dilations out of SAME padding": lambda c: pads_the_same(c) and "dilations" in c.attributes,
    "refuses SAME whose formula is negative": lambda c: (
        pads_the_same(c) and c.attributes["kernel_shape"] == (1,)
    ),
    "drops NaN, and turns -inf finite": lambda c: compares_values(c) and not is_finite(c.arrays[0]),
    "loses NaN in max, and leaks it off the image": lambda c: (
        c.op_type == "RoiAlign" and not is_finite(c.arrays[0])
    ),
    "refuses a negative number of samples": samples_an_inverted_box_adaptively,
    "has its own rules for coordinates that are not finite": lambda c: (
        c.op_type in ("RoiAlign", "GridSample") and not is_finite(c.arrays[1])
    ),
}
WHERE_ORT_IS_RIGHT = [case for case in parity.CASES if not any(gap(case) for gap in ORT_GAPS.values())]


@pytest.mark.parametrize("case", WHERE_ORT_IS_RIGHT, ids=repr)
def test_loops_agree_with_onnx_runtime(case):
    graph = build(case, "NCHW")
    assert_same(support.run_ort(graph.model, graph.feeds), case.expected, case.exact)


def test_onnx_runtime_checks_every_operator():
    assert {case.op_type for case in WHERE_ORT_IS_RIGHT} == set(parity.OPERATORS)


# The reference clamps the coordinate under border padding, and not each tap.
@pytest.mark.parametrize(
    "case",
    [c for c in parity.CASES if is_cubic_volume(c) and c.attributes["padding_mode"] != "border"],
    ids=repr,
)
def test_cubic_volumes_agree_with_the_onnx_reference(case):
    graph = build(case, "NCHW")
    assert_same(ReferenceEvaluator(graph.model).run(None, graph.feeds), case.expected)
