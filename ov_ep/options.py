"""Turns the provider's options into OpenVINO devices and the properties to compile with."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ov_ep import runtime
from ov_ep.devices import Devices, devices_of, kind_of
from ov_ep.input_shapes import Bounds, parse_bounds
from tercet.errors import OptionError
from tercet.options import MAX_THREADS
from tercet.provider import Provider

_KNOWN = (
    "device_type", "device_id", "precision", "num_of_threads", "num_streams", "cache_dir",
    "enable_opencl_throttling", "load_config", "model_priority", "disable_dynamic_shapes", "reshape_input",
)  # fmt: skip
# A tuning hint of ONNX Runtime's for quantized nodes, which this provider does not take.
_IGNORED = ("enable_qdq_optimizer",)
# ONNX Runtime's options that it would be wrong to ignore.
_REFUSED = {
    "layout": "OpenVINO chooses its own layouts",
    "context": "bind values on the device 'intel_gpu' through io_binding()",
    "enable_causallm": "models run without state",
}
_PRECISIONS = {
    **dict.fromkeys(("float32", "FP32", "ACCURACY"), "f32"),
    **dict.fromkeys(("float16", "FP16"), "f16"),
    **dict.fromkeys(("bfloat16", "BF16"), "bf16"),
}
# The first is the default.
_PRECISIONS_OF = {"CPU": ("f32", "f16", "bf16"), "GPU": ("f32", "f16"), "NPU": ("f16",)}
_PRECISION = "INFERENCE_PRECISION_HINT"


@dataclass(frozen=True)
class Target:
    devices: Devices
    # For `compile_model`. Under a scheduler, each device's own are in DEVICE_PROPERTIES.
    properties: dict[str, Any]
    has_float32_range: bool
    is_static: bool
    is_cached: bool
    bounds: Bounds


def target_of(provider: Provider) -> Target:
    for key, instead in _REFUSED.items():
        if key in provider.options:
            raise OptionError(f"{provider.name} does not support ONNX Runtime's option {key!r}; {instead}")
    provider.reject_unknown_options(_KNOWN, _IGNORED)
    devices, config = devices_of(provider), _load_config(provider)
    each = {
        device: _properties(provider, device, suffix) | _configured(provider, config, device)
        for device, suffix in devices.members.items()
    }
    properties: dict[str, Any]
    if devices.scheduler:
        properties = {"DEVICE_PROPERTIES": each} | _configured(provider, config, devices.scheduler)
        if devices.scheduler == "AUTO":
            properties = _priority(provider) | properties
    else:
        properties = each[devices.name]
    if folder := provider.options.get("cache_dir"):
        properties["CACHE_DIR"] = _cache_folder(provider, folder)
    return Target(
        devices,
        properties,
        has_float32_range=all(own[_PRECISION].lower() != "f16" for own in each.values()),
        # An NPU compiles only for fixed shapes.
        is_static=provider.flag("disable_dynamic_shapes") or "NPU" in devices.kinds,
        is_cached=any("CACHE_DIR" in own for own in (properties, *each.values())),
        bounds=parse_bounds(provider),
    )


def _properties(provider: Provider, device: str, suffix: str) -> dict[str, str]:
    kind, throttles = kind_of(device), provider.flag("enable_opencl_throttling")
    threads = _bounded_count(provider, "num_of_threads") or provider.session_options.threads
    priority, streams = _priority(provider), _bounded_count(provider, "num_streams")
    # Without the precision hint, a CPU that has bfloat16 computes in it, and a GPU in float16.
    properties = {_PRECISION: _precision(provider, kind, suffix), "PERFORMANCE_HINT": "LATENCY"}
    if kind == "CPU":
        # Pinned threads would fight the CPU provider's workers, and other sessions, for the same cores.
        properties |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_CPU_PINNING": "NO"}
    else:
        properties |= priority
    if kind == "GPU" and throttles:
        properties["GPU_QUEUE_THROTTLE"] = "LOW"
    if streams and kind != "NPU":
        properties["NUM_STREAMS"] = str(streams)
    return properties


def _precision(provider: Provider, kind: str, suffix: str) -> str:
    chosen = provider.choice("precision", list(_PRECISIONS)) if "precision" in provider.options else suffix
    if suffix and _PRECISIONS[chosen] != _PRECISIONS[suffix]:
        raise OptionError(f"{provider.name} options 'device_type' and 'precision' name different precisions")
    if chosen in ("", "ACCURACY"):
        return _PRECISIONS_OF[kind][0]
    if _PRECISIONS[chosen] not in _PRECISIONS_OF[kind]:
        raise OptionError(f"{provider.name} cannot have the precision {chosen}: OpenVINO's {kind} lacks it")
    return _PRECISIONS[chosen]


def _priority(provider: Provider) -> dict[str, str]:
    priority = provider.choice("model_priority", ("DEFAULT", "LOW", "MEDIUM", "HIGH"))
    return {} if priority == "DEFAULT" else {"MODEL_PRIORITY": priority}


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


def _load_config(provider: Provider) -> Mapping[str, Mapping[str, Any]]:
    """A dict, JSON text or the path of a JSON file, with OpenVINO's properties by device."""
    config = provider.options.get("load_config") or {}
    try:
        if isinstance(config, str | os.PathLike):
            is_text = str(config).lstrip().startswith(("{", "["))
            config = json.loads(str(config) if is_text else Path(config).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise OptionError(f"{provider.name} option 'load_config' cannot be read: {error}") from None
    names = (*_PRECISIONS_OF, "AUTO", "HETERO", "MULTI")
    if not isinstance(config, Mapping) or not all(
        kind_of(str(device)) in names and isinstance(own, Mapping) for device, own in config.items()
    ):
        raise OptionError(
            f"{provider.name} option 'load_config' must give properties by device, "
            'such as {"CPU": {"NUM_STREAMS": "2"}}'
        )
    return config


def _configured(provider: Provider, config: Mapping[str, Mapping[str, Any]], device: str) -> dict[str, str]:
    given = {**config.get(kind_of(device), {}), **config.get(device, {})}
    properties = {k: ("YES" if v else "NO") if isinstance(v, bool) else str(v) for k, v in given.items()}
    if properties:
        try:
            runtime.check_properties(device, properties)
        except RuntimeError as error:
            cause = runtime.cause_of(error)
            raise OptionError(
                f"{provider.name} option 'load_config' does not suit {device}: {cause}"
            ) from None
    return properties
