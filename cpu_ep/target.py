"""The processor that kernels are compiled for, and the tile sizes that follow from it."""

import os

import llvmlite.binding as llvm
import numpy as np

from tercet.dtypes import computed_as

# Numba reads the same two variables, so that they pick another target for both of us.
NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
TRIPLE = llvm.get_process_triple()

IS_X86 = TRIPLE.startswith("x86_64")
_ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

VECTOR_BYTES = 64 if "avx512f" in _ENABLED else 32 if "avx" in _ENABLED else 16
VECTOR_REGISTERS = 16 if IS_X86 and "avx512f" not in _ENABLED else 32
CONVERTS_FLOAT16 = "f16c" in _ENABLED or not IS_X86
CACHE_LINE = 64


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=NAME, features=FEATURES, reloc="static" if IS_X86 else "default", codemodel="jitdefault", jit=True
    )


def register_lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // computed_as(dtype).itemsize


def lanes_within(extent: int, dtype: np.dtype, registers: int = 1) -> int:
    """The widest vector, of up to this many registers, that fits in `extent` elements.

    Kernels cover an extent by moving their last vector back until it fits, so they need no scalar tail.
    """
    return min(1 << (extent.bit_length() - 1), registers * register_lanes(dtype))
