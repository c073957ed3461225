"""Image networks with random weights, in PyTorch and as ONNX."""

import functools
import io
import warnings

import torch
from torch import nn

from benchmarks.gpu_cases import TINY_NETWORK


class ChannelsLastInput(nn.Module):
    """Takes [N, H, W, C], so that neither runtime starts by converting its input."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network(image.permute(0, 3, 1, 2))


def image_shape(name: str, batch: int, layout: str) -> tuple[int, ...]:
    side = 16 if name == TINY_NETWORK else 224
    return (batch, side, side, 3) if layout == "NHWC" else (batch, 3, side, side)


def build(name: str, layout: str) -> nn.Module:
    """The same weights every time."""
    torch.manual_seed(0)
    if name == TINY_NETWORK:
        features = (nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        network = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    else:
        from torchvision.models import get_model

        network = get_model(name, weights=None)
    return (ChannelsLastInput(network) if layout == "NHWC" else network).eval()


@functools.lru_cache(maxsize=2)
def export(name: str, layout: str) -> bytes:
    """With the TorchScript exporter, which takes a fraction of the default one's time."""
    file, example = io.BytesIO(), (torch.zeros(image_shape(name, 1, layout)),)
    names = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(build(name, layout), example, file, dynamo=False, opset_version=19, **names)
    return file.getvalue()
