"""Reports what this machine has for gpu_check, and names what it lacks. Starts on a bare Python."""

import ctypes
import importlib.metadata
import importlib.util
import platform
import shutil
import sys
from collections.abc import Callable

from benchmarks.gpu_settings import Settings

# For each purpose: module, and the distribution that provides it.
_PACKAGES = {
    "Tercet": {
        "numpy": "numpy",
        "ml_dtypes": "ml-dtypes",
        "numba": "numba",
        "numba_cuda": "numba-cuda",
        "onnx": "onnx",
        "onnx_ir": "onnx-ir",
    },
    "the tests": {
        "pytest": "pytest",
        "xdist": "pytest-xdist",
        "hypothesis": "hypothesis",
        "onnxruntime": "onnxruntime",
    },
    "the benchmarks": {"torch": "torch"},
}
_HARDWARE_PACKAGES = {
    "the GPU": {"cupy": "cupy-cuda13x"},
    "Conv, Gemm and MatMul": {"nvmath": "nvmath-python", "cudnn": "nvidia-cudnn-frontend"},
    "torch.compile and RoiAlign's peer": {"triton": "triton", "torchvision": "torchvision"},
    "ending a test that hangs": {"pytest_timeout": "pytest-timeout"},
}


def gpu_name() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
    )
    return None if failed else name.value.decode()


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def _missing_packages(settings: Settings) -> list[str]:
    missing = []
    for purpose, packages in (_PACKAGES | ({} if settings.rehearsal else _HARDWARE_PACKAGES)).items():
        found = [name for module, name in packages.items() if importlib.util.find_spec(module)]
        print(f"For {purpose}: {', '.join(f'{name} {_version(name)}' for name in found) or 'nothing'}")
        missing += [f"{name}, for {purpose}" for name in packages.values() if name not in found]
    return missing


def _run_demo(settings: Settings) -> None:
    """Needs the compiler, the linker, the driver, cuDNN and cuBLASLt."""
    import numpy as np

    import tercet
    from tercet.demo import demo_model

    provider = ("cuda", {"emulate": settings.rehearsal})
    session = tercet.InferenceSession(demo_model(), tercet.SessionOptions(providers=[provider], strict=True))
    session.run(None, {"image": np.ones((1, 3, 64, 64), np.float32)})


def _run_torch(settings: Settings) -> None:
    import torch

    torch.ones(1, device="cuda").sum().item()


def _find_sanitizer(settings: Settings) -> None:
    if not shutil.which("compute-sanitizer"):
        raise FileNotFoundError("it comes with the CUDA toolkit")


def main(settings: Settings) -> int:
    print(f"Python {platform.python_version()}, {settings.processes} processes, on {settings.label}")
    missing = _missing_packages(settings)
    probes: dict[str, Callable[[Settings], None]] = {"a CUDA provider that runs a small network": _run_demo}
    if not settings.rehearsal:
        probes |= {"a PyTorch that uses the GPU": _run_torch, "compute-sanitizer on PATH": _find_sanitizer}
    for name, probe in probes.items():
        try:
            probe(settings)
            print(f"Found {name}")
        except Exception as error:
            missing.append(f"{name}\n  {type(error).__name__}: {error}")
    for name in missing:
        print(f"MISSING: {name}")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main(Settings.decode(sys.argv[1])))
