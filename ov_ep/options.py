"""Turns the provider's options into an OpenVINO device and the properties to compile with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ov_ep import runtime
from tercet.errors import OptionError, ProviderError
from tercet.options import MAX_THREADS
from tercet.provider import Provider

_KNOWN = ("device_type", "precision", "num_of_threads", "num_streams", "cache_dir")
# ONNX Runtime's tuning hints. No result depends on them.
_IGNORED = ("disable_dynamic_shapes", "enable_opencl_throttling", "enable_qdq_optimizer", "model_priority")
# ONNX Runtime's options that it would be wrong to ignore.
_REFUSED = {
    "device_id": "name the device in device_type, such as 'GPU.1'",
    "load_config": "set precision, num_of_threads, num_streams and cache_dir directly",
    "reshape_input": "shapes are taken from the inputs of each call",
    "layout": "OpenVINO chooses its own layouts",
    "context": "inputs and outputs are host arrays",
    "enable_causallm": "models run without state",
}
_PRECISIONS = {
    **dict.fromkeys(("float32", "FP32", "ACCURACY"), "f32"),
    **dict.fromkeys(("float16", "FP16"), "f16"),
    **dict.fromkeys(("bfloat16", "BF16"), "bf16"),
}
_DEVICE_KINDS = ("CPU", "GPU", "NPU")


@dataclass(frozen=True)
class Target:
    device: str
    properties: dict[str, str]

    @property
    def kind(self) -> str:
        return _kind_of(self.device)


def _kind_of(device: str) -> str:
    return device.partition(".")[0]


def target_of(provider: Provider) -> Target:
    for key, instead in _REFUSED.items():
        if key in provider.options:
            raise OptionError(f"{provider.name} does not support ONNX Runtime's option {key!r}; {instead}")
    provider.reject_unknown_options(_KNOWN, _IGNORED)
    device, precision = _device_and_precision(provider)
    threads = _bounded_count(provider, "num_of_threads") or provider.session_options.threads
    # Without the precision hint, a CPU that has bfloat16 computes in it.
    properties = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    if _kind_of(device) == "CPU":
        properties["INFERENCE_NUM_THREADS"] = str(threads)
    if streams := _bounded_count(provider, "num_streams"):
        properties["NUM_STREAMS"] = str(streams)
    if folder := provider.options.get("cache_dir"):
        properties["CACHE_DIR"] = _cache_folder(provider, folder)
    _require_present(device)
    return Target(device, properties)


def _device_and_precision(provider: Provider) -> tuple[str, str]:
    """ONNX Runtime also writes the two as one, such as GPU_FP16."""
    given = provider.options.get("device_type", "CPU")
    device, _, suffix = str(given).upper().partition("_")
    if _kind_of(device) not in _DEVICE_KINDS or suffix not in ("", "FP32", "FP16"):
        raise OptionError(
            f"{provider.name} option 'device_type' is {given!r}; it must be one CPU, GPU or NPU device, "
            f"and this machine has {', '.join(runtime.core().available_devices)}"
        )
    chosen = provider.choice("precision", list(_PRECISIONS)) if "precision" in provider.options else suffix
    precision = _PRECISIONS[chosen or "float32"]
    if suffix and precision != _PRECISIONS[suffix]:
        raise OptionError(f"{provider.name} options 'device_type' and 'precision' name different precisions")
    return device, precision


def _bounded_count(provider: Provider, key: str) -> int:
    if (count := provider.count(key)) > MAX_THREADS:
        raise OptionError(f"{provider.name} option {key!r} is {count}; it can be at most {MAX_THREADS}")
    return count


def _cache_folder(provider: Provider, folder: str | os.PathLike) -> str:
    try:
        os.makedirs(os.fspath(folder), exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise OptionError(f"{provider.name} option 'cache_dir' is {folder!r}: {error}") from None
    return os.path.abspath(folder)


def _require_present(device: str) -> None:
    core = runtime.core()
    # Listing the devices loads every plugin, and the CPU is always there.
    present: Sequence[str] = ["CPU"] if device == "CPU" else core.available_devices
    if not any(device in (name, _kind_of(name), f"{name}.0") for name in present):
        raise ProviderError(f"OpenVINO has no device {device!r} here; it has {', '.join(present)}")
