"""From a launch to PTX (Numba), and from PTX to machine code (nvJitLink). Neither step needs a driver."""

from __future__ import annotations

import functools
import importlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_ep.steps import Divisor, Fixed, Kernel, Launch, leaves
from tercet import dtypes
from tercet.cache import cached, toolchain_digest
from tercet.errors import ProviderError
from tercet.tensor import Tensor

# PTX is made once, for this compute capability, and linked for the GPU at hand.
OLDEST_ARCHITECTURE = 80

_HERE = Path(__file__).parent
_SOURCES = (_HERE / "compiler.py", _HERE / "steps.py", _HERE / "kernels")
_TOOLS = ("numba", "numba-cuda", "llvmlite", "nvidia-nvvm", "nvidia-nvjitlink")
_compiling = threading.Lock()


class Binary(NamedTuple):
    """Machine code for one architecture, and what the assembler reported about it."""

    cubin: bytes
    registers: int
    spilled_bytes: int
    local_bytes: int


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    kernel: Kernel
    ptx: str

    def link(self, architecture: int) -> Binary:
        return _binary(self.ptx, architecture)


@dataclass(frozen=True)
class Parameter:
    """The type of an argument. `kind` is "pointer", "number", "divisor", "fixed", "none" or "tuple"."""

    kind: str
    # A dtype, a fixed value or the class of a tuple.
    detail: Any = None
    items: tuple[Parameter, ...] = ()


def compile_launch(launch: Launch) -> CompiledKernel:
    index = np.dtype(f"int{launch.index_bits}")
    return _compiled(launch.kernel, tuple(_parameter(a, index) for a in launch.arguments), index)


def pack_arguments(launch: Launch, address_of: Callable[[Tensor], int]) -> tuple[np.generic, ...]:
    """One scalar for each parameter of the compiled kernel."""
    bits = launch.index_bits
    signed, unsigned = np.dtype(f"int{bits}").type, np.dtype(f"uint{bits}").type

    def scalars(leaf: Any) -> Iterator[np.generic]:
        if isinstance(leaf, Tensor) or leaf is None:
            yield np.uint64(0 if leaf is None else address_of(leaf))
        elif isinstance(leaf, Divisor):
            yield from map(unsigned, (leaf.value, *leaf.magic(bits)))
        elif isinstance(leaf, np.generic):
            yield leaf
        elif not isinstance(leaf, Fixed):
            yield np.float32(leaf) if isinstance(leaf, float) else signed(leaf)

    return tuple(scalar for leaf in leaves(launch.arguments) for scalar in scalars(leaf))


def _parameter(argument: Any, index: np.dtype) -> Parameter:
    match argument:
        case Tensor():
            return Parameter("pointer", argument.dtype)
        case np.generic():
            return Parameter("number", argument.dtype)
        case int() | float():
            return Parameter("number", index if isinstance(argument, int) else dtypes.FLOAT32)
        case Divisor():
            return Parameter("divisor", index)
        case Fixed():
            return Parameter("fixed", argument.value)
        case tuple():
            return Parameter("tuple", type(argument), tuple(_parameter(item, index) for item in argument))
        case None:
            return Parameter("none")
    raise TypeError(f"a kernel cannot take {argument!r}")


@functools.cache
def _compiled(kernel: Kernel, parameters: tuple[Parameter, ...], index: np.dtype) -> CompiledKernel:
    key = f"ptx {toolchain_digest(_SOURCES, _TOOLS)} {kernel!r} {parameters!r} {index}"
    return CompiledKernel(kernel, cached(key, lambda: _compile(kernel, parameters, index).encode()).decode())


def _compile(kernel: Kernel, parameters: tuple[Parameter, ...], index: np.dtype) -> str:
    with _compiling:
        from numba import cuda

        if getattr(cuda, "implementation", None) != "NVIDIA":
            raise ProviderError(
                "numba.cuda is Numba's own deprecated target and not numba-cuda. Install numba-cuda into the"
                " environment itself: `pip install --target` skips the .pth file that activates it"
            )
        from gpu_ep.kernels import binding

        factory = getattr(importlib.import_module(f"gpu_ep.kernels.{kernel.module}"), kernel.factory)
        signature = tuple(map(binding.parameter_type, parameters))
        function = factory(**dict(kernel.structure))
        with binding.compiling(index):
            ptx, _ = cuda.compile_ptx(function, signature, cc=divmod(OLDEST_ARCHITECTURE, 10))
    # Numba's name spells out every parameter type, which makes PTX and profiles unreadable.
    (mangled,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    return ptx.replace(mangled, kernel.entry)


@functools.cache
def _binary(ptx: str, architecture: int) -> Binary:
    key = f"cubin {toolchain_digest(_SOURCES[:1], _TOOLS)} {architecture} {ptx}"
    report, _, cubin = cached(key, lambda: _link(ptx, architecture)).partition(b"\n")
    return Binary(cubin, *json.loads(report))


def _link(ptx: str, architecture: int) -> bytes:
    """One line with the figures of `Binary`, and then the cubin."""
    from cuda.bindings import nvjitlink

    # A hit in nvJitLink's own cache would report no figures.
    options = [f"-arch=sm_{architecture}", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        source = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        cause = log.decode().strip("\0\n")
        raise ProviderError(f"cannot link a kernel for sm_{architecture}: {error}\n{cause}") from None
    finally:
        nvjitlink.destroy(linker)
    patterns = (rb"[Uu]sed (\d+) registers", rb"(\d+) bytes spill", rb"(\d+) bytes stack frame")
    figures = [max(map(int, re.findall(pattern, log))) for pattern in patterns]
    return json.dumps(figures).encode() + b"\n" + cubin
