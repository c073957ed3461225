"""The one place that imports OpenVINO, so that its telemetry is off first."""

import functools
import importlib
import os
import re
import sys
import threading
from typing import Any

import numpy as np

from tercet.errors import ProviderError
from tercet.graph.nodes import printable

Release = tuple[int, int]

OLDEST_RELEASE: Release = (2025, 4)
_INSTALL = 'in a clone of Tercet, run pip install ".[openvino]"'
_TELEMETRY = "openvino_telemetry"
_importing = threading.Lock()


def _import_without_telemetry() -> Any:
    """`import openvino` itself sends an event and writes a client id, unless it is stopped.

    The variable is read by the separate telemetry package, whose version is not ours to choose. So that
    package is hidden during the import too, and OpenVINO binds its own do-nothing stub instead.
    """
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_TELEMETRY, None)
    try:
        return importlib.import_module("openvino")
    finally:
        if modules[_TELEMETRY] is None:
            del modules[_TELEMETRY]


@functools.cache
def openvino() -> Any:
    try:
        with _importing:
            return _import_without_telemetry()
    except ImportError as error:
        raise ProviderError(f"OpenVINO cannot be imported ({error}); {_INSTALL}") from None


def release() -> Release:
    year, number = re.findall(r"\d+", openvino().get_version())[:2]
    return int(year), int(number)


@functools.cache
def core() -> Any:
    """Sessions share it, so settings go with each compilation and never on the core."""
    if release() < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise ProviderError(f"OpenVINO {openvino().get_version()} is older than {oldest}; {_INSTALL}")
    return openvino().Core()


def operations() -> Any:
    return openvino().opset13


def cause_of(error: Exception) -> str:
    """OpenVINO's messages start with a trace through its sources."""
    return printable(str(error).strip().rpartition("\n")[2])


def check_properties(device: str, properties: dict[str, str]) -> None:
    """Raises RuntimeError unless the device takes them. Only compiling tells, so it compiles one node."""
    x = operations().parameter([1], np.float32)
    core().compile_model(openvino().Model([operations().relu(x)], [x]), device, properties)
