"""Opens a device, or says what this machine lacks. Every default session asks, so a no must come quickly."""

import ctypes
import functools
import importlib.util
import sys

from gpu_ep.devices.base import Device
from tercet.errors import ProviderError

OLDEST_DRIVER = 13000
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_EMULATE = "To run the CUDA kernels without a GPU, slowly, give the provider the option emulate=True"


def install_hint(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in a clone of Tercet'


def missing_packages(extra: str, packages: dict[str, str]) -> str | None:
    """`packages` gives the distribution that provides each module."""
    missing = [name for module, name in packages.items() if importlib.util.find_spec(module) is None]
    verb = "is" if len(missing) == 1 else "are"
    return f"{' and '.join(missing)} {verb} not installed; {install_hint(extra)}" if missing else None


@functools.cache
def _gpu_count() -> int | str:
    """The number of GPUs, or why there are none to use."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return f"no NVIDIA driver was found ({_DRIVER} cannot be loaded); install driver 580 or later"
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < OLDEST_DRIVER:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return f"the NVIDIA driver supports CUDA {found} and not CUDA 13; install driver 580 or later"
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        return f"the NVIDIA driver finds no GPU (CUDA status {status}); check CUDA_VISIBLE_DEVICES"
    return count.value


def open_device(device_id: int, emulate: bool) -> Device:
    if emulate:
        if missing := missing_packages("emulator", {"numba_cuda": "numba-cuda"}):
            raise ProviderError(missing)
        from gpu_ep.devices.emulated import EmulatedDevice

        return EmulatedDevice()
    count = _gpu_count()
    missing = missing_packages("cuda", {"cupy": "CuPy", "numba_cuda": "numba-cuda"})
    if isinstance(count, str) or missing:
        causes = [cause for cause in (count, missing) if isinstance(cause, str)]
        raise ProviderError(f"{'. Also, '.join(causes)}. {_EMULATE}")
    if device_id >= count:
        raise ProviderError(f"device_id is {device_id}, but the GPUs here are numbered 0 to {count - 1}")
    from gpu_ep.devices.real import RealDevice

    return RealDevice(device_id)
