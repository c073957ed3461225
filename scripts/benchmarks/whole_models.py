"""The models that the CUDA provider is measured on, under the names of their recipes, and their inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Feeds = dict[str, np.ndarray]
DECODER_LAYERS, DECODER_HEADS, HEAD_SIZE = 6, 12, 64
DETECTOR_CHANNELS, DETECTOR_STRIDE = 256, 16


def _noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def images(batch: int, side: int) -> Feeds:
    return {"pixel_values": _noise(batch, 3, side, side)}


def _tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(2000, 12000, (batch, length))


def sentences(batch: int, length: int) -> Feeds:
    """Every second sentence is a quarter padding."""
    lengths = length - np.arange(batch) % 2 * (length // 4)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": _tokens(batch, length) * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def decode_step(batch: int, past: int) -> Feeds:
    slots = [
        f"past_key_values.{layer}.{kind}" for layer in range(DECODER_LAYERS) for kind in ("key", "value")
    ]
    return {
        "input_ids": _tokens(batch, 1),
        "attention_mask": np.ones((batch, past + 1), np.int64),
        "position_ids": np.full((batch, 1), past),
    } | {slot: _noise(batch, DECODER_HEADS, past, HEAD_SIZE, seed=seed) for seed, slot in enumerate(slots)}


def regions(batch: int, side: int) -> Feeds:
    """Feature maps of this side, with as many boxes in each."""
    corners = np.random.default_rng(0).uniform(0, side * DETECTOR_STRIDE, (batch * side, 2, 2))
    return {
        "features": _noise(batch, DETECTOR_CHANNELS, side, side),
        "boxes": np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32),
        "images": np.arange(batch).repeat(side),
    }


class Workload(NamedTuple):
    feeds: Callable[[int, int], Feeds]
    # The second argument of `feeds` in benchmarks, and what it counts.
    size: int
    unit: str


MODELS = {
    "resnet50": Workload(images, 224, "pixels square"),
    "mobilenet-v3": Workload(images, 224, "pixels square"),
    "minilm": Workload(sentences, 128, "tokens"),
    "vit": Workload(images, 224, "pixels square"),
    "distilgpt2": Workload(decode_step, 128, "past tokens"),
    "detector-head": Workload(regions, 50, "boxes and pixels square"),
}
