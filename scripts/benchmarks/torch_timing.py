"""Times PyTorch as `gpu_ep.timing` times Tercet: many runs in one CUDA graph, between two events."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.torch_operators import Peer

REPEATS = 5
# The copies that runs take turns among add up to this many L2 caches, unless that takes too many.
L2_MULTIPLE, MAX_COPIES = 3, 256


class Rotation(NamedTuple):
    copies: int
    runs: int


def median_of(sample: Callable[[], float]) -> float:
    return statistics.median(sample() for _ in range(REPEATS))


class HostBench:
    """Stands in for the GPU in a rehearsal."""

    device, backend, l2_bytes = "cpu", "eager", 0

    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        # Tercet keeps float32 operands whole unless it is told otherwise.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    def rotation(self, nbytes: int, least_runs: int) -> Rotation:
        copies = min(max(math.ceil(L2_MULTIPLE * self.l2_bytes / nbytes), 2), MAX_COPIES)
        return Rotation(copies, copies * math.ceil(least_runs / copies))

    def compile(self, peer: Peer) -> Peer:
        # Cases share code objects, and past eight variants of one, Dynamo would stop compiling it.
        torch.compiler.reset()
        function = torch.compile(peer.function, backend=self.backend, fullgraph=True, dynamic=False)
        return peer._replace(function=function)

    def time(self, peer: Peer, rotation: Rotation) -> float:
        """Milliseconds for each run."""
        inputs = [[argument.clone() for argument in peer.arguments] for _ in range(rotation.copies)]
        # Holding on to outputs makes them rotate too. One reused buffer would stay in the cache.
        outputs: list[Any] = [None] * rotation.copies

        def work() -> None:
            for run in range(rotation.runs):
                turn = run % rotation.copies
                outputs[turn] = None
                outputs[turn] = peer.function(*inputs[turn])

        # Tuning and loading must be over before a capture.
        peer.function(*inputs[0])
        return median_of(self._stopwatch(work)) / rotation.runs

    def memory(self, peer: Peer) -> int:
        """The most bytes that a network holds during a run: its weights, its inputs and what it allocates."""
        held = (*peer.function.state_dict().values(), *peer.arguments)
        return sum(tensor.nbytes for tensor in held) + self._allocated_by(
            lambda: peer.function(*peer.arguments)
        )

    def _allocated_by(self, work: Callable[[], object]) -> int:
        return 0

    def _stopwatch(self, work: Callable[[], None]) -> Callable[[], float]:
        def sample() -> float:
            start = time.perf_counter()
            work()
            return 1000 * (time.perf_counter() - start)

        return sample


class GpuBench(HostBench):
    device, backend = "cuda", "inductor"

    def __init__(self) -> None:
        from torch._inductor import config

        super().__init__()
        # Choices that were timed while other processes compiled must not be reused.
        config.autotune_local_cache = False
        self.l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        # The default stream cannot be captured, and libraries warm up for one stream at a time.
        torch.cuda.set_stream(torch.cuda.Stream())

    def _allocated_by(self, work: Callable[[], object]) -> int:
        """Tensors only: not what PyTorch's allocator keeps in reserve, nor what tuning took in the first run."""
        work()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before

    def _stopwatch(self, work: Callable[[], None]) -> Callable[[], float]:
        # Tercet's garbage frees device memory, which would spoil a capture.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            work()
        graph.replay()
        torch.cuda.synchronize()

        def sample() -> float:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end)

        return sample
