"""Pooling, scatter and sampling at shapes from real networks, for the CPU and the GPU benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx

Shape = tuple[int, ...]
Inputs = Callable[[np.random.Generator, Shape], list[np.ndarray]]


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Case:
    name: str
    op_type: str
    # Of the first input, channels first.
    shape: Shape
    attributes: dict = field(default_factory=dict)
    # The other inputs, given the first one's shape.
    others: Inputs = lambda rng, shape: []
    # The inputs that are images, and so are transposed in NHWC. A case with none has no NHWC form.
    images: tuple[int, ...] = (0,)
    outputs: int = 1

    @property
    def family(self) -> str:
        if "Scatter" in self.op_type or self.op_type == "MaxUnpool":
            return "scatter"
        return "pooling" if "Pool" in self.op_type else "sampling"

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("NCHW", "NHWC") if self.images else ("NCHW",)

    def inputs(self, shape: Shape | None = None) -> list[np.ndarray]:
        """Channels first. Another `shape` scales the case, for instance to a larger batch."""
        rng = np.random.default_rng(0)
        return [normal(rng, *(shape or self.shape)), *self.others(rng, shape or self.shape)]

    def model(self, layout: str, inputs: list[np.ndarray]) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """The graph and its feeds. In NHWC, images are channels last, with a Transpose on each side."""
        make, rank = onnx.helper.make_node, inputs[0].ndim
        to_last, to_first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
        feeds, names, nodes = {}, [], []
        for position, array in enumerate(inputs):
            turned = layout == "NHWC" and position in self.images
            feeds[f"x{position}"] = np.ascontiguousarray(array.transpose(to_last) if turned else array)
            names.append(f"first{position}" if turned else f"x{position}")
            nodes += [make("Transpose", [f"x{position}"], names[-1:], perm=to_first)] if turned else []
        outputs = [f"y{position}" for position in range(self.outputs)]
        results = [f"result_{name}" for name in outputs] if layout == "NHWC" else outputs
        nodes.append(make(self.op_type, names, results, **self.attributes))
        nodes += [make("Transpose", [r], [y], perm=to_last) for r, y in zip(results, outputs) if r != y]

        def declare(name: str, dtype: np.dtype, shape: Shape | None) -> onnx.ValueInfoProto:
            return onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape
            )

        declared = [declare(name, array.dtype, array.shape) for name, array in feeds.items()]
        types = (inputs[0].dtype, np.dtype(np.int64))
        graph = onnx.helper.make_graph(
            nodes, "case", declared, [declare(*p, None) for p in zip(outputs, types)]
        )
        # The opsets at which the peers have the most kernels.
        opset = {"TensorScatter": 24, "GridSample": 20}.get(self.op_type, 19)
        imports = [onnx.helper.make_opsetid("", opset)]
        return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def window(
    rank: int, kernel: int | Shape, stride: int | Shape = 1, pad: int | Shape = 0, **others: int
) -> dict:
    kernel, stride, pad = ((v,) * rank if isinstance(v, int) else v for v in (kernel, stride, pad))
    return {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, **others}


def _edges(rng: np.random.Generator, nodes: int, per_node: int) -> np.ndarray:
    """Destinations with a heavy tail: a few nodes receive most of the edges."""
    return rng.permutation(nodes)[(nodes * rng.random(nodes * per_node) ** 4).astype(np.int64)]


def messages_by_element(per_node: int) -> Inputs:
    def make(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
        edges = _edges(rng, shape[0], per_node)
        return [np.repeat(edges[:, None], shape[1], axis=1), normal(rng, len(edges), shape[1])]

    return make


def messages_by_row(per_node: int) -> Inputs:
    def make(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
        edges = _edges(rng, shape[0], per_node)
        return [edges[:, None], normal(rng, len(edges), shape[1])]

    return make


def distinct_rows(share: float) -> Inputs:
    def make(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
        rows = rng.permutation(shape[0])[: max(int(share * shape[0]), 1)]
        return [rows[:, None], normal(rng, len(rows), *shape[1:])]

    return make


def permutations(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
    return [rng.random(shape).argsort(axis=-1), normal(rng, *shape)]


def labels(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
    one = (shape[0], 1, *shape[2:])
    return [rng.integers(0, shape[1], one), normal(rng, *one)]


def disparities(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
    shifts = rng.integers(0, 8, (shape[0], 1, *shape[2:]))
    columns = np.maximum(np.arange(shape[-1]) - shifts, 0)
    return [np.repeat(columns, shape[1], axis=1), normal(rng, *shape)]


def cache_update(tokens: int) -> Inputs:
    def make(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
        length = min(tokens, shape[2])
        return [normal(rng, *shape[:2], length, shape[3]), rng.integers(0, shape[2] - length + 1, shape[0])]

    return make


def pooled_indices(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
    n, c, h, w = np.indices(shape, sparse=True)
    rows, columns = 2 * h + rng.integers(0, 2, shape), 2 * w + rng.integers(0, 2, shape)
    return [((n * shape[1] + c) * 2 * shape[2] + rows) * 2 * shape[3] + columns]


def boxes(per_image: int) -> Inputs:
    """Boxes of 7 to 28 pixels, as a feature pyramid assigns them to a level."""

    def make(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
        count, limits = per_image * shape[0], np.array(shape[:1:-1])
        sizes = np.minimum(rng.uniform(7, 28, (count, 2)), limits)
        corners = rng.random((count, 2)) * (limits - sizes)
        return [np.hstack([corners, corners + sizes]).astype(np.float32), np.arange(count) // per_image]

    return make


def flow(rng: np.random.Generator, shape: Shape) -> list[np.ndarray]:
    """The identity grid, moved by a few pixels."""
    axes = np.meshgrid(*(np.linspace(-1, 1, extent) for extent in shape[2:]), indexing="ij")
    identity = np.stack(axes[::-1], axis=-1)
    return [
        (identity + normal(rng, shape[0], *identity.shape) * 4 / np.array(shape[:1:-1])).astype(np.float32)
    ]


def points(*extents: int) -> Inputs:
    return lambda rng, shape: [rng.uniform(-1.05, 1.05, (shape[0], *extents, 2)).astype(np.float32)]


def _roi(size: int, ratio: int, mode: str = "avg") -> dict:
    return {"output_height": size, "output_width": size, "sampling_ratio": ratio, "mode": mode}


ADD, MAX = {"reduction": "add"}, {"reduction": "max"}

CASES = [
    Case("ResNet stem", "MaxPool", (1, 64, 112, 112), window(2, 3, 2, 1)),
    Case("ResNet stem, batch 16", "MaxPool", (16, 64, 112, 112), window(2, 3, 2, 1)),
    Case("VGG block 2", "MaxPool", (1, 128, 112, 112), window(2, 2, 2)),
    Case("LeNet", "MaxPool", (1, 16, 10, 10), window(2, 2, 2)),
    Case("GoogLeNet branch", "MaxPool", (1, 512, 14, 14), window(2, 3, 1, 1)),
    Case("SqueezeNet, ceil_mode", "MaxPool", (1, 128, 55, 55), window(2, 3, 2, ceil_mode=1)),
    Case("YOLO SPPF 5x5", "MaxPool", (1, 256, 20, 20), window(2, 5, 1, 2)),
    Case("YOLO SPP 13x13", "MaxPool", (1, 512, 19, 19), window(2, 13, 1, 6)),
    Case("SegNet encoder, indices", "MaxPool", (1, 64, 180, 240), window(2, 2, 2), outputs=2),
    Case("SincNet audio", "MaxPool", (1, 80, 15975), window(1, 3, 3)),
    Case("I3D video", "MaxPool", (1, 192, 16, 28, 28), window(3, 3, 1, 1)),
    Case("C3D video", "MaxPool", (1, 128, 16, 56, 56), window(3, 2, 2)),
    Case("Inception v3 branch", "AveragePool", (1, 288, 35, 35), window(2, 3, 1, 1, count_include_pad=1)),
    Case("DenseNet transition", "AveragePool", (1, 256, 28, 28), window(2, 2, 2)),
    Case("PANNs audio", "AveragePool", (1, 64, 1001, 64), window(2, 2, 2)),
    Case("SSIM on RGB", "AveragePool", (1, 3, 192, 640), window(2, 3)),
    Case("L2 pooling", "LpPool", (1, 128, 56, 56), window(2, 3, 2, 1)),
    Case("ResNet head", "GlobalAveragePool", (1, 2048, 7, 7)),
    Case("ResNet head, batch 32", "GlobalAveragePool", (32, 2048, 7, 7)),
    Case("EfficientNet squeeze", "GlobalAveragePool", (1, 96, 56, 56)),
    Case("PointNet", "GlobalMaxPool", (4, 1024, 1024)),
    Case("GCN on a small graph", "ScatterElements", (2708, 16), ADD, messages_by_element(4), ()),
    Case("GraphSAGE, skewed", "ScatterElements", (20000, 64), ADD, messages_by_element(10), ()),
    Case("EdgeConv max, skewed", "ScatterElements", (4096, 64), MAX, messages_by_element(20), ()),
    Case("Top-p unsort", "ScatterElements", (4, 50257), {"axis": 1}, permutations, ()),
    Case("One-hot labels", "ScatterElements", (1, 21, 256, 256), {"axis": 1}, labels, (0, 1, 2)),
    Case("Stereo splatting", "ScatterElements", (1, 32, 96, 320), {"axis": 3, **ADD}, disparities, (0, 1, 2)),
    Case("Message rows, skewed", "ScatterND", (20000, 128), ADD, messages_by_row(10), ()),
    Case("Mesh normals", "ScatterND", (50000, 3), ADD, messages_by_row(6), ()),
    Case("PointPillars canvas", "ScatterND", (214272, 64), {}, distinct_rows(0.056), ()),
    Case("Expert outputs", "ScatterND", (128, 768), {}, distinct_rows(0.25), ()),
    Case("KV cache, decode", "TensorScatter", (1, 8, 2048, 128), {}, cache_update(1), ()),
    Case("KV cache, prefill", "TensorScatter", (4, 12, 256, 64), {}, cache_update(128), ()),
    Case("SegNet decoder", "MaxUnpool", (1, 64, 90, 120), window(2, 2, 2), pooled_indices, (0, 1)),
    Case("Mask R-CNN boxes", "RoiAlign", (1, 256, 100, 152), _roi(7, 2), boxes(300)),
    Case("Mask R-CNN masks, adaptive", "RoiAlign", (1, 256, 50, 76), _roi(14, 0), boxes(30)),
    Case("RoiAlign max", "RoiAlign", (1, 64, 50, 76), _roi(7, 2, "max"), boxes(20)),
    Case("PWC-Net feature warp", "GridSample", (1, 64, 56, 128), {}, flow),
    Case(
        "RIFE frame warp",
        "GridSample",
        (1, 3, 544, 960),
        {"padding_mode": "border", "align_corners": 1},
        flow,
    ),
    Case("RAFT correlation lookup", "GridSample", (2852, 1, 46, 62), {"align_corners": 1}, points(9, 9)),
    Case("Deformable attention", "GridSample", (8, 32, 40, 40), {}, points(300, 4)),
    Case("Spatial transformer", "GridSample", (1, 1, 28, 28), {}, flow),
    Case(
        "Bicubic warp", "GridSample", (1, 3, 256, 256), {"mode": "cubic", "padding_mode": "reflection"}, flow
    ),
    Case("VoxelMorph volume", "GridSample", (1, 4, 48, 64, 56), {}, flow),
]

# A check on the figures above: no kernel is tuned to these. Replace any that is.
HELD_OUT_CASES = [
    Case("AlexNet", "MaxPool", (4, 96, 55, 55), window(2, 3, 2)),
    Case("CRNN text", "MaxPool", (1, 256, 8, 50), window(2, (2, 2), (2, 1), (0, 1))),
    Case("SuperPoint suppression", "MaxPool", (1, 1, 480, 640), window(2, 9, 1, 4)),
    Case("CenterNet peaks", "MaxPool", (1, 80, 128, 128), window(2, 3, 1, 1)),
    Case("ENet, indices", "MaxPool", (1, 16, 128, 256), window(2, 3, 2, 1), outputs=2),
    Case("Text CNN", "MaxPool", (8, 100, 62), window(1, 62)),
    Case("PSPNet pyramid", "AveragePool", (1, 512, 60, 60), window(2, 10, 10)),
    Case("PoolFormer", "AveragePool", (1, 320, 14, 14), window(2, 3, 1, 1)),
    Case("Autoformer trend", "AveragePool", (32, 21, 120), window(1, 25)),
    Case("MobileNetV3 squeeze", "GlobalAveragePool", (1, 72, 28, 28)),
    Case("CBAM", "GlobalMaxPool", (8, 256, 14, 14)),
    Case("Molecule batch", "ScatterElements", (900, 300), ADD, messages_by_element(2), ()),
    Case("Token unshuffle", "ScatterElements", (64, 196), {"axis": 1}, permutations, ()),
    Case("Voxel features", "ScatterND", (16000, 10), ADD, messages_by_row(5), ()),
    Case("Embedding rows", "ScatterND", (30522, 384), {}, distinct_rows(0.02), ()),
    Case("KV cache, batch 8", "TensorScatter", (8, 4, 512, 64), {}, cache_update(4), ()),
    Case("ENet decoder", "MaxUnpool", (2, 16, 64, 128), window(2, 2, 2), pooled_indices, (0, 1)),
    Case("Cascade head", "RoiAlign", (2, 96, 32, 32), _roi(7, 0), boxes(50)),
    Case("Thin-plate rectifier", "GridSample", (4, 3, 32, 100), {"padding_mode": "border"}, flow),
    Case("PointRend", "GridSample", (1, 256, 64, 64), {}, points(784, 1)),
    Case("Label warp", "GridSample", (1, 1, 512, 512), {"mode": "nearest"}, flow),
]
