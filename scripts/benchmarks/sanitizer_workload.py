"""Launches every kernel family on small, ragged shapes. compute-sanitizer watches this run."""

import sys
import traceback
from typing import NamedTuple

import numpy as np
import onnx

import tercet
from benchmarks import kernel_cases as cases
from benchmarks.gpu_settings import Settings
from benchmarks.kernel_cases import ADD, MAX, Case, window
from gpu_ep.steps import Launch


class Graph(NamedTuple):
    """What takes more than one node to launch: ONNX text from x to y, in the role of a `Case`."""

    name: str
    body: str
    shape: cases.Shape
    layouts: tuple[str, ...] = ("NCHW",)

    def inputs(self) -> list[np.ndarray]:
        return [np.random.default_rng(0).standard_normal(self.shape, np.float32)]

    def model(self, layout: str, inputs: list[np.ndarray]) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        graph = f"g (float{list(self.shape)} x) => (y) {{ one = Constant<value_ints=[1]>() {self.body} }}"
        return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 22]> {graph}'), {"x": inputs[0]}


class Work(NamedTuple):
    case: Case | Graph
    dtype: str = "float32"
    deterministic: bool = False


def _rows(rng: np.random.Generator, shape: cases.Shape) -> list[np.ndarray]:
    return [rng.integers(-shape[0], shape[0], 29)]


_ROI = {"output_height": 3, "output_width": 3}
_ATTEND = "k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, x)"
WORKLOAD = [
    Work(Case("elementwise", "Relu", (3, 67), images=())),
    Work(Case("transpose", "Transpose", (131, 70), images=())),
    Work(Case("gather", "Gather", (37, 12), {}, _rows, ())),
    Work(Case("aligned pool", "MaxPool", (2, 16, 16, 16), window(2, 3, 2, 1))),
    Work(Case("ragged pool", "AveragePool", (2, 3, 19, 23), window(2, 3, 1, 1)), "float16"),
    Work(Case("pool with indices", "MaxPool", (1, 8, 11, 13), window(2, 2, 2), outputs=2)),
    Work(Case("large window", "MaxPool", (1, 8, 19, 19), window(2, 13, 1, 6))),
    Work(Case("small planes", "GlobalAveragePool", (2, 72, 7, 7))),
    Work(Case("long planes", "GlobalMaxPool", (1, 4, 9000))),
    Work(Case("atomic sums", "ScatterElements", (300, 16), ADD, cases.messages_by_element(4), ())),
    Work(Case("contended maxima", "ScatterND", (20, 1), MAX, cases.messages_by_row(300), ())),
    Work(Case("sorted sums", "ScatterND", (300, 4), ADD, cases.messages_by_row(9), ()), deterministic=True),
    Work(Case("last wins", "ScatterND", (300, 8), {}, cases.messages_by_row(3), ())),
    Work(Case("distinct indices", "ScatterElements", (3, 45001), {"axis": 1}, cases.permutations, ())),
    Work(Case("cache", "TensorScatter", (2, 3, 16, 8), {}, cases.cache_update(3), ())),
    Work(Case("unpool", "MaxUnpool", (1, 4, 9, 11), window(2, 2, 2), cases.pooled_indices, (0, 1))),
    Work(Case("boxes", "RoiAlign", (2, 8, 30, 31), _ROI, cases.boxes(3))),
    Work(Case("warp", "GridSample", (2, 8, 13, 17), {}, cases.flow)),
    Work(Graph("attention", f"q = Identity(x) {_ATTEND}", (2, 70, 20))),
    Work(Graph("one query", f"two = Add(one, one) q = Slice(x, one, two, one) {_ATTEND}", (2, 70, 20))),
    Work(Graph("short rows", "y = Softmax(x)", (5, 37))),
    Work(Graph("long rows", "y = ArgMax<axis=1>(x)", (600, 1101))),
    Work(Graph("one long row", "y = ArgMax<axis=1>(x)", (1, 70001))),
    Work(Graph("running totals", "axis = Squeeze(one) y = CumSum(x, axis)", (1, 9001))),
    Work(Graph("largest", "k = Constant<value_ints=[300]>() y, places = TopK(x, k)", (1, 1501))),
    Work(Graph("places", "y = NonZero(x)", (1501,))),
]


def launch(work: Work, layout: str, emulate: bool) -> list[str]:
    """The kernels that ran. A session has its own memory, so that each starts out uninitialised."""
    inputs = [a.astype(work.dtype) if a.dtype.kind == "f" else a for a in work.case.inputs()]
    model, feeds = work.case.model(layout, inputs)
    provider = ("cuda", {"layout": layout, "emulate": emulate})
    options = tercet.SessionOptions(
        providers=[provider], strict=True, use_deterministic_compute=work.deterministic
    )
    session = tercet.InferenceSession(model, options)
    # Copying the outputs shows initcheck any element that was never written.
    session.run(None, feeds)
    plans = [plan for _, cache in session._executor.compiled for plan in cache._plans.values()]
    return [step.kernel.entry for plan in plans for step in plan.scheduled.steps if isinstance(step, Launch)]


def main(settings: Settings) -> int:
    kernels, failures = set(), 0
    for work in WORKLOAD:
        for layout in work.case.layouts:
            print(f"{work.case.name}, {layout}")
            try:
                kernels.update(launch(work, layout, settings.rehearsal))
            except Exception:
                traceback.print_exc()
                failures += 1
    print(f"Launched {len(kernels)} kernel families on {settings.label}, with {failures} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Settings.decode(sys.argv[1])))
