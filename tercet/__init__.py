"""Tercet: an ONNX inference runtime with CUDA, OpenVINO and CPU providers, and ONNX Runtime's Python API."""

from tercet.binding import IOBinding
from tercet.errors import (
    Error,
    InputError,
    ModelError,
    OptionError,
    ProviderError,
    ProviderWarning,
    UnsupportedError,
)
from tercet.explain import Explanation, Placement
from tercet.feeds import NodeArg
from tercet.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from tercet.registry import get_all_providers, get_available_providers
from tercet.session import InferenceSession
from tercet.values import OrtValue

__version__ = "0.1.0"

__all__ = [
    "Error",
    "ExecutionMode",
    "Explanation",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "ModelError",
    "NodeArg",
    "OptionError",
    "OrtValue",
    "Placement",
    "ProviderError",
    "ProviderWarning",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
    "get_all_providers",
    "get_available_providers",
]
