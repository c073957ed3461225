"""How each real model is fetched or exported. A recipe writes the file it is given.

The TorchScript exporter is several times quicker than PyTorch's default one, so only ResNet-50 uses both.
"""

import importlib.metadata
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

for switch in ("HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"):
    os.environ[switch] = "1"

MINILM = "Xenova/all-MiniLM-L6-v2"
MODELS: dict[str, Callable[[Path], None]] = {}


def recipe(function: Callable[[Path], None]) -> Callable[[Path], None]:
    MODELS[function.__name__.replace("_", "-")] = function
    return function


def cache_folder() -> Path:
    return Path(os.environ.get("TERCET_MODEL_DIR") or "~/.cache/tercet-models").expanduser()


def path_of(name: str) -> str:
    path = cache_folder() / name / "model.onnx"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; run scripts/fetch_models {name}")
    return str(path)


def download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def export(
    path: Path,
    model: Any,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    outputs: list[str],
    **options: Any,
) -> None:
    """Exports `forward`, a function of the example `inputs` that calls `model`."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> Any:
            return forward(*tensors)

    options = {"dynamo": False, "input_names": list(inputs), "output_names": outputs, **options}
    with torch.no_grad():
        torch.onnx.export(Wrapper().eval(), tuple(inputs.values()), str(path), verbose=False, **options)


def export_classifier(path: Path, repository: str, **options: Any) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(repository)
    # The default exporter takes a batch of one for a constant.
    inputs = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    export(path, model, lambda images: model(images).logits, inputs, ["logits"], **options)


def batched(*names: str) -> dict[str, dict[int, str]]:
    return {name: {0: "batch"} for name in names}


@recipe
def resnet50(path: Path) -> None:
    """microsoft/resnet-50 from PyTorch's default exporter, with external data"""
    options = {"dynamo": True, "external_data": True, "dynamic_shapes": (({0: "batch"},),)}
    export_classifier(path, "microsoft/resnet-50", **options)


@recipe
def resnet50_torchscript(path: Path) -> None:
    """microsoft/resnet-50 from PyTorch's TorchScript exporter"""
    export_classifier(path, "microsoft/resnet-50", dynamic_axes=batched("pixel_values", "logits"))


@recipe
def mobilenet_v3(path: Path) -> None:
    """MobileNetV3-Large, with random weights"""
    import torch
    from benchmarks import torch_convolutional

    torch.manual_seed(0)
    model, inputs = torch_convolutional.mobilenet_v3(), {"pixel_values": torch.zeros(2, 3, 224, 224)}
    axes = batched("logits") | {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export(path, model, model, inputs, ["logits"], dynamic_axes=axes)


@recipe
def detector_head(path: Path) -> None:
    """the box and mask branches of Mask R-CNN, with random weights"""
    import torch
    from benchmarks.torch_convolutional import DetectorHead

    torch.manual_seed(0)
    model, outputs = DetectorHead(), ["scores", "deltas", "masks"]
    features, boxes = torch.zeros(2, model.CHANNELS, 8, 8), torch.zeros(3, 4)
    inputs = {"features": features, "boxes": boxes, "images": torch.zeros(3, dtype=torch.int64)}
    axes = {name: {0: "boxes"} for name in ("boxes", "images", *outputs)}
    axes["features"] = {0: "batch", 2: "height", 3: "width"}
    export(path, model, model, inputs, outputs, dynamic_axes=axes)


@recipe
def minilm(path: Path) -> None:
    """Xenova/all-MiniLM-L6-v2"""
    shutil.copyfile(download(MINILM, "onnx/model.onnx"), path)


@recipe
def minilm_quantized(path: Path) -> None:
    """Xenova/all-MiniLM-L6-v2, dynamically quantized to 8 bits by its publisher"""
    shutil.copyfile(download(MINILM, "onnx/model_quantized.onnx"), path)


@recipe
def minilm_optimized(path: Path) -> None:
    """Xenova/all-MiniLM-L6-v2 with the com.microsoft operators of ONNX Runtime's transformer optimizer"""
    from onnxruntime.transformers.optimizer import optimize_model

    source = download(MINILM, "onnx/model.onnx")
    optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))


@recipe
def distilgpt2(path: Path) -> None:
    """distilbert/distilgpt2 with past key values"""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    layers, heads = model.config.n_layer, model.config.n_head
    slots = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    lengths = {"input_ids": 3, "attention_mask": 8, "position_ids": 3}
    inputs = {name: torch.ones(2, length, dtype=torch.int64) for name, length in lengths.items()}
    inputs |= {f"past_key_values.{s}": torch.zeros(2, heads, 5, model.config.n_embd // heads) for s in slots}
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total_length"}
    axes |= {f"past_key_values.{slot}": {0: "batch", 2: "past_length"} for slot in slots}
    axes |= {f"present.{slot}": {0: "batch", 2: "total_length"} for slot in slots}
    export(path, model, forward, inputs, ["logits", *(f"present.{s}" for s in slots)], dynamic_axes=axes)


@recipe
def vit(path: Path) -> None:
    """google/vit-base-patch16-224"""
    export_classifier(path, "google/vit-base-patch16-224", dynamic_axes=batched("pixel_values", "logits"))


@recipe
def whisper_encoder(path: Path) -> None:
    """the encoder of openai/whisper-tiny"""
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs, outputs = {"input_features": torch.zeros(1, 80, 3000)}, ["last_hidden_state"]
    axes = batched(*inputs, *outputs)
    export(path, model, lambda audio: model(audio).last_hidden_state, inputs, outputs, dynamic_axes=axes)


def without_timm(name: str) -> str:
    """A DETR weight's name with transformers' own ResNet as the backbone. timm would need torchvision."""
    for pattern, replacement in (
        (r"model\.conv1", "model.embedder.embedder.convolution"),
        (r"model\.bn1", "model.embedder.embedder.normalization"),
        (r"\.layer(\d)\.", lambda match: f".encoder.stages.{int(match[1]) - 1}.layers."),
        (r"\.conv(\d)", lambda match: f".layer.{int(match[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda match: f".layer.{int(match[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ):
        name = re.sub(pattern, replacement, name)
    return name


@recipe
def detr(path: Path) -> None:
    """facebook/detr-resnet-50, for images of any size"""
    import torch
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    repository = "facebook/detr-resnet-50"
    config = DetrConfig.from_pretrained(repository)
    config.backbone_config = ResNetConfig(out_features=["stage4"])
    weights = {without_timm(k): v for k, v in load_file(download(repository, "model.safetensors")).items()}
    model, report = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if report["missing_keys"]:
        raise OSError(f"the checkpoint lacks {sorted(report['missing_keys'])}")

    def forward(images: Any) -> tuple[Any, Any]:
        result = model(images)
        return result.logits, result.pred_boxes

    inputs, outputs = {"pixel_values": torch.zeros(2, 3, 96, 128)}, ["logits", "pred_boxes"]
    axes = batched(*outputs) | {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    export(path, model, forward, inputs, outputs, dynamic_axes=axes)


@recipe
def piper(path: Path) -> None:
    """the en_US-ljspeech-medium voice of rhasspy/piper-voices"""
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(download("rhasspy/piper-voices", file), path)


@recipe
def silero_vad(path: Path) -> None:
    """the voice activity detector in the silero-vad package"""
    package = importlib.metadata.distribution("silero-vad")
    shutil.copyfile(str(package.locate_file("silero_vad/data/silero_vad.onnx")), path)
