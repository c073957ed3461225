"""A GPU, through CuPy. Nothing here decides anything, because only hardware can test it."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cupy import cuda
from cupy.cuda import runtime

from gpu_ep.compiler import OLDEST_ARCHITECTURE, CompiledKernel
from gpu_ep.descriptors import Convolution, Descriptor, FlashAttention, Gemm
from gpu_ep.devices.base import Command, Device, Gate, OutOfMemoryError, Routine, Span
from gpu_ep.devices.discovery import install_hint
from tercet.errors import ProviderError

# Each module has a class `Library`. They are imported on first use, so that other kernels run without them.
_LIBRARIES = {
    Gemm: ("cublaslt", "cuBLASLt"),
    Convolution: ("cudnn_graphs", "cuDNN"),
    FlashAttention: ("cudnn_graphs", "cuDNN"),
}

# cudaErrorMemoryAllocation, and the driver's number for the same.
_OUT_OF_MEMORY = 2
# Freeing memory waits for the whole GPU, and any such wait spoils a capture, whichever thread makes it.
_no_capture = Gate()


class RealDevice(Device):
    type_name = "cuda"

    def __init__(self, device_id: int) -> None:
        super().__init__()
        self._event: Any = None
        self._gpu = cuda.Device(device_id)
        self._functions: dict[CompiledKernel, Any] = {}
        self._libraries: dict[type[Descriptor], Any] = {}
        with self._doing("start"):
            self._architecture = int(self._gpu.compute_capability)
            self.sm_count = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, device_id)
            self._stream = cuda.Stream(non_blocking=True)
        self.stream = self._stream.ptr
        if self._architecture < OLDEST_ARCHITECTURE:
            raise ProviderError(
                f"GPU {device_id} is sm_{self._architecture}; kernels need sm_{OLDEST_ARCHITECTURE} or later"
            )

    @contextlib.contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        """Makes this GPU the thread's current one, and turns CuPy's errors into ours."""
        try:
            with self._gpu:
                yield
        except (runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            kind = OutOfMemoryError if error.status == _OUT_OF_MEMORY else ProviderError
            raise kind(f"the GPU failed to {action}: {error}") from error

    def _guarded(self, action: str, function: Callable[..., object], *arguments: Any) -> None:
        with self._doing(action):
            function(*arguments)

    def allocate(self, nbytes: int) -> int:
        # CuPy's pool would keep the memory after the session has gone.
        with self._doing(f"allocate {nbytes} bytes"):
            return runtime.malloc(nbytes)

    def free(self, address: int) -> None:
        _no_capture.soon(functools.partial(self._guarded, "free memory", runtime.free, address))

    def allocate_pinned(self, nbytes: int) -> int:
        with self._doing(f"pin {nbytes} bytes of host memory"):
            return runtime.hostAlloc(nbytes, runtime.hostAllocDefault)

    def free_pinned(self, address: int) -> None:
        _no_capture.soon(functools.partial(self._guarded, "free pinned memory", runtime.freeHost, address))

    def _transfer(self, target: int, source: int, nbytes: int, kind: int) -> None:
        with self._doing("copy"):
            runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)

    def upload_pinned(self, address: int, array: np.ndarray) -> None:
        self._transfer(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def download_pinned(self, array: np.ndarray, address: int) -> None:
        self._transfer(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def upload(self, address: int, array: np.ndarray) -> None:
        # CUDA has one call for both kinds of memory, and this array may be of either.
        self.upload_pinned(address, array)
        self.synchronize()

    def download(self, array: np.ndarray, address: int) -> None:
        self.download_pinned(array, address)
        self.synchronize()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._transfer(target, source, nbytes, runtime.memcpyDeviceToDevice)

    def memset(self, address: int, byte: int, nbytes: int) -> None:
        with self._doing("set memory"):
            runtime.memsetAsync(address, byte, nbytes, self._stream.ptr)

    def launcher(
        self,
        kernel: CompiledKernel,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: tuple[np.generic, ...],
        spans: Sequence[Span],
    ) -> Command:
        name = kernel.kernel.entry
        if kernel not in self._functions:
            with self._doing(f"load {name}"):
                module = cuda.Module()
                module.load(kernel.link(self._architecture).cubin)
                self._functions[kernel] = module.get_function(name)
        function, dynamic_shared_bytes = self._functions[kernel], 0
        return functools.partial(
            self._guarded,
            f"launch {name}",
            function,
            grid,
            block,
            arguments,
            dynamic_shared_bytes,
            self._stream,
        )

    def _library(self, kind: type[Descriptor]) -> Any:
        if kind not in self._libraries:
            module, name = _LIBRARIES[kind]
            try:
                with self._gpu:
                    self._libraries[kind] = importlib.import_module(f"{__package__}.{module}").Library(
                        self._stream
                    )
            except (ImportError, OSError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise ProviderError(f"{name} cannot be loaded ({cause}); {install_hint('cuda')}") from error
        return self._libraries[kind]

    def missing_library(self, kind: type[Descriptor]) -> str | None:
        try:
            self._library(kind)
        except ProviderError as error:
            return str(error)
        return None

    def routine(self, descriptor: Descriptor) -> Routine:
        library = self._library(type(descriptor))
        with self._doing("choose an algorithm"):
            run, workspace_bytes = library.routine(descriptor)
        return Routine(functools.partial(self._guarded, "run a library call", run), workspace_bytes)

    def synchronize(self) -> None:
        with self._doing("finish its work"):
            self._stream.synchronize()

    def synchronize_all(self) -> None:
        with _no_capture, self._doing("finish its work"):
            runtime.deviceSynchronize()

    def order(self, earlier: int, later: int) -> None:
        with self._doing(f"wait for stream {earlier:#x}"):
            # A wait is for the record that came just before it, so one event serves them all.
            self._event = self._event or cuda.Event(disable_timing=True)
            runtime.eventRecord(self._event.ptr, earlier)
            runtime.streamWaitEvent(later, self._event.ptr)

    def follow(self, producer: Any) -> None:
        # PyTorch and CuPy look up their stream by the current GPU.
        self._guarded("wait for an array", super().follow, producer)

    def capture(self, work: Command) -> Command:
        with _no_capture, self._doing("capture a graph"):
            self._stream.begin_capture(runtime.streamCaptureModeThreadLocal)
            try:
                work()
            finally:
                graph = self._stream.end_capture()
        return functools.partial(self._guarded, "replay a graph", graph.launch, self._stream)

    def time(self, work: Command) -> float:
        with self._doing("time its work"):
            start, end = cuda.Event(), cuda.Event()
            start.record(self._stream)
            work()
            end.record(self._stream)
            end.synchronize()
            return cuda.get_elapsed_time(start, end)
