"""The models that the OpenVINO provider is tested and timed on, and their inputs.

The detector and the LSTM have seeded random weights. The others come from scripts/fetch_models.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]

_CLASSES, _ANCHORS = 21, 6
# Channels and stride of each separable block. The detector reads those in _FEATURE_BLOCKS.
_BLOCKS = (
    *((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5),
    *((1024, 2), (1024, 1), (512, 2), (256, 2), (256, 2), (128, 2)),
)
_FEATURE_BLOCKS = (10, 12, 13, 14, 15, 16)
_IMAGE_SIDE = 300


class _Graph:
    """Collects lines of ONNX text, and the weights that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def constant(self, array: np.ndarray) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = array
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def number(self, value: float) -> str:
        return self.constant(np.array(value, np.float32))

    def weights(self, *shape: int, deviation: float) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) * np.float32(deviation))

    def node(self, operator: str, *inputs: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {operator}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> str:
        fan_in = inputs // groups * size**2
        weights = self.weights(outputs, inputs // groups, size, size, deviation=(2 / fan_in) ** 0.5)
        settings = f"strides = {[stride] * 2}, pads = {[size // 2] * 4}, group = {groups}"
        return self.node(f"Conv<{settings}>", x, weights, self.weights(outputs, deviation=0.05))

    def relu6(self, x: str) -> str:
        return self.node("Clip", x, self.number(0), self.number(6))

    def model(self, signature: str) -> bytes:
        header = '<ir_version: 8, opset_import: ["" : 17]>'
        proto = onnx.parser.parse_model(f"{header} g {signature} {{ {' '.join(self.lines)} }}")
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in self._constants.items())
        return proto.SerializeToString()


def _anchors(side: int, scale: float) -> np.ndarray:
    """A centre and a size for each cell and aspect ratio."""
    centres = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    ratios = np.sqrt([1, 2, 1 / 2, 3, 1 / 3, 1.5])
    sizes = scale * np.stack([ratios, 1 / ratios], 1)
    return np.concatenate(np.broadcast_arrays(centres[:, None], sizes[None]), 2).reshape(-1, 4)


@functools.cache
def detector() -> bytes:
    """SSD300 on MobileNet: heads on six scales, box decoding, the 200 best anchors, and suppression by class."""
    g = _Graph()
    x, channels, side = g.relu6(g.conv("images", 3, 32, 3, 2)), 32, _IMAGE_SIDE // 2
    offsets, logits, anchors = [], [], []
    for block, (wider, stride) in enumerate(_BLOCKS):
        x = g.relu6(g.conv(g.relu6(g.conv(x, channels, channels, 3, stride, channels)), channels, wider, 1))
        channels, side = wider, -(-side // stride)
        if block in _FEATURE_BLOCKS:
            anchors.append(_anchors(side, 0.2 + 0.15 * len(anchors)))
            for parts, width in ((offsets, 4), (logits, _CLASSES)):
                head = g.node("Transpose<perm = [0, 2, 3, 1]>", g.conv(x, channels, _ANCHORS * width, 3))
                parts.append(g.node("Reshape", head, g.integers(0, -1, width)))
    centres, sizes = map(g.constant, np.split(np.concatenate(anchors).astype(np.float32), 2, 1))
    g.lines.append(f"shift, growth = Split<axis = 2>({g.node('Concat<axis = 1>', *offsets)})")
    centre = g.node("Add", g.node("Mul", g.node("Mul", "shift", g.number(0.1)), sizes), centres)
    size = g.node("Mul", g.node("Exp", g.node("Mul", "growth", g.number(0.2))), sizes)
    half = g.node("Mul", size, g.number(0.5))
    boxes = g.node("Concat<axis = 2>", g.node("Sub", centre, half), g.node("Add", centre, half))
    chances = g.node("Softmax<axis = 2>", g.node("Concat<axis = 1>", *logits))
    scores = g.node("Slice", chances, g.integers(1), g.integers(_CLASSES), g.integers(2))
    g.lines += [
        f"best = ReduceMax<axes = [2]>({scores})",
        f"top, places = TopK<axis = 1>(best, {g.integers(200)})",
        f"boxes = GatherND<batch_dims = 1>({boxes}, places)",
        f"kept = GatherND<batch_dims = 1>({scores}, places)",
        "scores = Transpose<perm = [0, 2, 1]>(kept)",
        f"selected = NonMaxSuppression(boxes, scores, {g.integers(100)}, {g.number(0.45)}, {g.number(0.05)})",
    ]
    outputs = "float[n, 200, 4] boxes, float[n, 20, 200] scores, int64[m, 3] selected"
    return g.model(f"(float[n, 3, {_IMAGE_SIDE}, {_IMAGE_SIDE}] images) => ({outputs})")


@functools.cache
def tagger() -> bytes:
    """An embedding, two bidirectional LSTM layers of 256 units, and a classifier for each token."""
    g, hidden, width = _Graph(), 256, 128
    x = g.node("Transpose<perm = [1, 0, 2]>", g.node("Gather", g.weights(5000, width, deviation=1), "tokens"))
    for _ in range(2):
        weights = [g.weights(2, 4 * hidden, depth, deviation=depth**-0.5) for depth in (width, hidden)]
        biases = g.weights(2, 8 * hidden, deviation=0.1)
        states = g.node(f'LSTM<hidden_size = {hidden}, direction = "bidirectional">', x, *weights, biases)
        x = g.node("Reshape", g.node("Transpose<perm = [0, 2, 1, 3]>", states), g.integers(0, 0, -1))
        width = 2 * hidden
    g.lines.append(f"tags = MatMul({x}, {g.weights(width, 32, deviation=width**-0.5)})")
    return g.model("(int64[batch, length] tokens) => (float[length, batch, 32] tags)")


@functools.cache
def alternating() -> bytes:
    """Convolutions for OpenVINO between pools that it does not take, all on tensors of one shape."""
    g, x = _Graph(), "x"
    for _ in range(4):
        x = g.node("LpPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", g.conv(x, 32, 32, 3))
    return g.model(f"(float[1, 32, 56, 56] x) => (float[1, 32, 56, 56] {x})")


def _fetched(name: str) -> Callable[[], str]:
    def path() -> str:
        cache = Path(os.environ.get("TERCET_MODEL_DIR") or "~/.cache/tercet-models").expanduser()
        if not (file := cache / name / "model.onnx").is_file():
            raise FileNotFoundError(f"{file} is missing; run scripts/fetch_models {name}")
        return str(file)

    return path


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng([batch, length]).integers(1000, 5000, (batch, length))


def _sentences(batch: int, length: int) -> Feeds:
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 :] = 0
    return {"input_ids": _tokens(batch, length), "attention_mask": mask, "token_type_ids": 0 * mask}


def decoder_step(length: int, past: int) -> Feeds:
    slots = [f"past_key_values.{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    return {
        "input_ids": _tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
    } | {slot: _normal(1, 12, past, 64) for slot in slots}


@dataclass(frozen=True)
class Network:
    source: Callable[[], bytes | str]
    # A small input and a large one, by their descriptions.
    inputs: dict[str, Callable[[], Feeds]]


def _batches(name: str, side: int, *counts: int) -> dict[str, Callable[[], Feeds]]:
    return {f"batch {n}": lambda n=n: {name: _normal(n, 3, side, side)} for n in counts}  # type: ignore[misc]


NETWORKS = {
    "ResNet-50": Network(_fetched("resnet50"), _batches("pixel_values", 224, 1, 8)),
    "MobileNetV3": Network(_fetched("mobilenet-v3"), _batches("pixel_values", 224, 1, 16)),
    "SSD": Network(detector, _batches("images", _IMAGE_SIDE, 1, 4)),
    "MiniLM": Network(
        _fetched("minilm"), {"1 x 16": lambda: _sentences(1, 16), "8 x 128": lambda: _sentences(8, 128)}
    ),
    "distilgpt2": Network(
        _fetched("distilgpt2"),
        {"1 token after 64": lambda: decoder_step(1, 64), "128 tokens": lambda: decoder_step(128, 0)},
    ),
    "BiLSTM": Network(
        tagger,
        {"1 x 16": lambda: {"tokens": _tokens(1, 16)}, "16 x 128": lambda: {"tokens": _tokens(16, 128)}},
    ),
}
