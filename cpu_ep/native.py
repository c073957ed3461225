"""Loads kernels' machine code into the process. A cache hit never imports Numba."""

import importlib
import os
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from cpu_ep import target
from cpu_ep.launch import Kernel, Routine
from cpu_ep.records import ENTRY
from tercet.cache import cached, toolchain_digest

_PACKAGE = Path(__file__).parent
_SOURCES = tuple(
    _PACKAGE / name for name in ("kernels", "compiler.py", "formulas.py", "target.py", "records.py")
)

# Each kernel has an engine to itself, because symbol names from different processes can collide.
_loaded: dict[tuple[Kernel | Routine, Any], tuple[int, llvm.ExecutionEngine]] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(kernel: Kernel | Routine, signature: Any = None) -> int:
    """The entry point of the kernel, compiled for arguments of these kinds. It stays loaded for good."""
    if known := _loaded.get((kernel, signature)):
        return known[0]
    with _lock:
        if (kernel, signature) not in _loaded:
            toolchain = toolchain_digest(_SOURCES, ("numba", "llvmlite"))
            key = repr((toolchain, target.TRIPLE, target.NAME, target.FEATURES, kernel, signature))
            code = cached(key, lambda: _build(kernel, signature))
            _loaded[kernel, signature] = _load(code)
        return _loaded[kernel, signature][0]


def _build(kernel: Kernel | Routine, signature: Any) -> bytes:
    if isinstance(kernel, Routine):
        return importlib.import_module("cpu_ep.formulas").build(kernel)
    return importlib.import_module("cpu_ep.compiler").build(kernel, signature)


def _load(code: bytes) -> tuple[int, llvm.ExecutionEngine]:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY)
    # Workers may still be running when the interpreter shuts down, so the code is never unmapped.
    engine.detach()
    return address, engine
