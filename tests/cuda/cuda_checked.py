"""Small graphs, audited on the emulator and compared with the CPU provider."""

import onnx
import support
from cuda_audit import audit
from row_graphs import TYPE_NAMES
from support import model, relative_error

# Sums are taken in another order than on the CPU, which can tip a 16-bit rounding.
TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def checked(proto, feeds, exact=False, **options):
    report = audit(proto, feeds, **options)
    results = [report.outputs, *([support.run(proto, feeds, support.cuda())] if support.ON_HARDWARE else [])]
    for outputs in results:
        for actual, expected in zip(outputs, support.run(proto, feeds), strict=True):
            if exact or expected.dtype.name not in TOLERANCES:
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                assert actual.tobytes() == expected.tobytes()
            else:
                assert relative_error(actual, expected) <= TOLERANCES[expected.dtype.name]
    return report


def graph(body, outputs="y", opset=23, constants=None, **feeds):
    """The outputs take their types from the nodes."""
    inputs = ", ".join(
        f"{TYPE_NAMES.get(a.dtype.name, a.dtype.name)}[{','.join('?' * a.ndim)}] {name}"
        for name, a in feeds.items()
    )
    proto = model(f"rows ({inputs}) => ({outputs}) {{ {body} }}", opset, **(constants or {}))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto, feeds
