"""Finds providers by name, and turns a user's provider list into working providers."""

from __future__ import annotations

import difflib
import functools
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from tercet.errors import InputError, OptionError, ProviderError, ProviderWarning
from tercet.memory import DeviceMemory
from tercet.options import ProviderList, SessionOptions
from tercet.provider import Provider

CUDA, OPENVINO, CPU = "CUDAExecutionProvider", "OpenVINOExecutionProvider", "CPUExecutionProvider"

_SHORT_NAMES = {"cuda": CUDA, "openvino": OPENVINO, "cpu": CPU}
_CLASSES = {
    CUDA: ("gpu_ep.provider", "CudaProvider"),
    OPENVINO: ("ov_ep.provider", "OpenVinoProvider"),
    CPU: ("cpu_ep.provider", "CpuProvider"),
}
# The provider whose `open_memory` serves each device type that an OrtValue can be on.
_DEVICE_TYPES = {"cuda": CUDA, "emulated_cuda": CUDA, "intel_gpu": OPENVINO}
# DLPack's numbers for devices. The emulator's is one that no library would mistake for memory that it can read.
DLPACK_TYPES = {"cuda": 2, "emulated_cuda": 1002}
_ONLY_IN_ONNX_RUNTIME = [
    f"{name}ExecutionProvider"
    for name in (
        *(
            "ACL",
            "ArmNN",
            "Azure",
            "CANN",
            "CoreML",
            "Dml",
            "Dnnl",
            "Js",
            "MIGraphX",
            "Nnapi",
            "NvTensorRTRTX",
        ),
        *(
            "QNN",
            "ROCM",
            "Rknpu",
            "SNPE",
            "Tensorrt",
            "Tvm",
            "VSINPU",
            "VitisAI",
            "WebGpu",
            "WebNN",
            "Xnnpack",
        ),
    )
]


def create(name: str, options: Mapping[str, Any], session_options: SessionOptions) -> Provider:
    if name in _ONLY_IN_ONNX_RUNTIME:
        raise ProviderError("Tercet has no such provider; list cuda, openvino or cpu instead")
    return _class_of(name)(options, session_options)


def _class_of(name: str) -> type[Provider]:
    module, class_name = _CLASSES[name]
    return getattr(importlib.import_module(module), class_name)


def memory_named(device_type: str, device_id: int) -> DeviceMemory | None:
    """None for the host's."""
    name = str(device_type).lower()
    if name == "cpu":
        return None
    if name not in _DEVICE_TYPES:
        raise OptionError(f"unknown device type {device_type!r}; it can be cpu, {', '.join(_DEVICE_TYPES)}")
    if not isinstance(device_id, int) or device_id < 0:
        raise OptionError(f"device_id is {device_id!r}; it must be a whole number")
    return _open_memory(name, device_id)


def memory_for_dlpack(number: int, device_id: int) -> DeviceMemory:
    for device_type, known in DLPACK_TYPES.items():
        if number == known:
            return _open_memory(device_type, device_id)
    raise InputError(f"arrays on DLPack's device type {number} are not supported; copy it to the CPU or CUDA")


@functools.cache
def _open_memory(device_type: str, device_id: int) -> DeviceMemory:
    return _class_of(_DEVICE_TYPES[device_type]).open_memory(device_type, device_id)


@functools.cache
def host_provider() -> Any:
    """The CPU provider that folds constants and evaluates shape arithmetic."""
    return create(CPU, {}, SessionOptions())


def get_all_providers() -> list[str]:
    return list(_CLASSES)


def get_available_providers() -> list[str]:
    """The providers that work on this machine. CUDA counts only with a real GPU."""
    return [name for name in _CLASSES if works(name)]


def works(name: str) -> bool:
    return bool(_try_default(name, SessionOptions()))


def _try_default(name: str, session_options: SessionOptions) -> list[Provider]:
    try:
        return [create(name, {}, session_options)]
    except ProviderError:
        return []


def long_name(name: object) -> str:
    if isinstance(name, str) and (name in _CLASSES or name in _ONLY_IN_ONNX_RUNTIME):
        return name
    if isinstance(name, str) and name.lower() in _SHORT_NAMES:
        return _SHORT_NAMES[name.lower()]
    close = difflib.get_close_matches(str(name), [*_SHORT_NAMES, *_CLASSES], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise OptionError(f"unknown provider {name!r}; the providers are {', '.join(_SHORT_NAMES)}.{hint}")


def _parse(listed: ProviderList) -> dict[str, Mapping[str, Any]]:
    if isinstance(listed, str):
        raise OptionError(f"providers must be a list, such as [{listed!r}]")
    parsed: dict[str, Mapping[str, Any]] = {}
    for entry in listed:
        name, options = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, {})
        if not isinstance(options, Mapping):
            raise OptionError(f"the options of provider {name!r} must be a dict, not {options!r}")
        if parsed.setdefault(long_name(name), options) != options:
            raise OptionError(f"provider {name!r} is listed twice, with different options")
    return parsed


def resolve(listed: ProviderList | None, session_options: SessionOptions) -> list[Provider]:
    """The providers to ask, in order. CPU comes last unless it is listed, or `strict` forbids it."""
    if not listed:
        return [*_try_default(CUDA, session_options), create(CPU, {}, session_options)]
    providers, failures = [], []
    for name, options in _parse(listed).items():
        try:
            providers.append(create(name, options, session_options))
        except ProviderError as error:
            failures.append(f"{name} cannot be used: {error}")
    if not providers:
        raise ProviderError("\n".join(failures))
    for failure in failures:
        warnings.warn(failure, ProviderWarning, stacklevel=3)
    if not session_options.strict and all(provider.name != CPU for provider in providers):
        providers.append(create(CPU, {}, session_options))
    return providers
