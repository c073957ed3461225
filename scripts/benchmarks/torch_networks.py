"""The benchmarks' networks with random weights, in PyTorch and as ONNX."""

import functools
import io
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks import torch_convolutional, torch_transformers
from benchmarks.gpu_cases import TINY_NETWORK
from benchmarks.whole_models import MODELS, Feeds, images

_BUILDERS: dict[str, Callable[[], nn.Module]] = {
    TINY_NETWORK: torch_convolutional.tiny,
    "resnet50": torch_convolutional.resnet50,
    "mobilenet-v3": torch_convolutional.mobilenet_v3,
    "minilm": torch_transformers.MiniLm,
    "vit": torch_transformers.Vit,
    "distilgpt2": torch_transformers.DecodeStep,
    "detector-head": torch_convolutional.DetectorHead,
}


class InHalf(nn.Module):
    """Computes in float16 between float32 inputs and outputs, as Tercet's `precision` does. Boxes stay float32."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        # Tensor cores want channels last, which PyTorch chooses if the weights lie that way.
        self.network = network.to(torch.float16, memory_format=torch.channels_last)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.network(*(x.half() if x.ndim == 4 else x for x in inputs))
        return tuple(y.float() for y in (result if isinstance(result, tuple) else [result]))


def feeds(name: str, batch: int) -> Feeds:
    """In the order of the network's arguments."""
    return images(batch, 16) if name == TINY_NETWORK else MODELS[name].feeds(batch, MODELS[name].size)


def build(name: str) -> nn.Module:
    """The same weights every time."""
    torch.manual_seed(0)
    return _BUILDERS[name]().eval()


@functools.lru_cache(maxsize=1)
def export(name: str) -> bytes:
    """With the TorchScript exporter, which takes a fraction of the default one's time."""
    file, example = io.BytesIO(), feeds(name, 1)
    names = {"input_names": list(example), "dynamic_axes": {each: {0: f"{each}_count"} for each in example}}
    arguments = tuple(map(torch.from_numpy, example.values()))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), torch.no_grad():
        torch.onnx.export(build(name), arguments, file, dynamo=False, opset_version=20, **names)
    return file.getvalue()
