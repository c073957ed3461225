"""A program's launches, laid out as records that one native call runs."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from cpu_ep import native
from cpu_ep import records as r
from cpu_ep.launch import Kernel, Launch, Routine, Scratch, Status
from cpu_ep.memory import ALIGNMENT, Workspace
from cpu_ep.workers import WORKERS
from tercet.errors import InputError
from tercet.plan.arena import place
from tercet.primitives import Primitive, bad_index
from tercet.tensor import Buffer, Tensor

# Handing work to another thread costs about a microsecond.
CYCLES_PER_THREAD = 6_000
# More chunks than threads even out the load; each costs an atomic and a call.
CHUNKS_PER_THREAD = 8
CYCLES_PER_CHUNK = 40_000
# The allocator serves smaller outputs without going to the operating system.
REUSE_OUTPUTS_FROM_BYTES = 32 << 10


@functools.cache
def _runner() -> Callable[[tuple], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)(
        native.address_of(Kernel.of("runner.run_plan"), None)
    )


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _split(launch: Launch, most_threads: int) -> tuple[int, int]:
    """How many chunks, on how many threads."""
    threads = max(1, min(most_threads, launch.items, int(launch.cycles // CYCLES_PER_THREAD)))
    each = max(1, min(CHUNKS_PER_THREAD, int(launch.cycles // (threads * CYCLES_PER_CHUNK))))
    return launch.items if launch.is_coarse else min(launch.items, threads * each), threads


class Plan:
    def __init__(
        self,
        steps: Sequence[tuple[Primitive, Launch]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        threads: int,
        workspaces: list[Workspace],
    ) -> None:
        # The launches also keep their constants alive.
        self.steps = steps
        self._workspaces = workspaces
        self._outputs = [(t.shape, t.dtype, t.buffer.nbytes) for t in outputs]
        self._run = _runner()
        splits = [_split(launch, threads) for _, launch in steps]
        self._threads = max((threads for _, threads in splits), default=1)
        bases = {tensor.buffer: r.BASE_ARRAYS + i for i, tensor in enumerate((*inputs, *outputs))}
        arguments = self._encode_arguments(bases)

        self._words = np.empty(r.PLAN_HEADER + len(steps) * r.STEP_WORDS + sum(map(len, arguments)), np.int64)
        self._words[[r.PLAN_STEPS, r.PLAN_POOL, r.PLAN_ARRAYS]] = len(steps), WORKERS.address, len(bases)
        position, address = r.PLAN_HEADER + len(steps) * r.STEP_WORDS, self._words.ctypes.data
        records = self._words[r.PLAN_HEADER : position].reshape(-1, r.STEP_WORDS)
        for record, (_, launch), split, words in zip(records, steps, splits, arguments):
            record[r.STEP_ENTRY] = native.address_of(launch.kernel, launch.flattened[1])
            record[r.STEP_ARGUMENTS], record[r.STEP_ITEMS] = address + 8 * position, launch.items
            record[r.STEP_CHUNKS], record[r.STEP_THREADS] = split
            self._words[position : position + len(words)] = words
            position += len(words)

    def _encode_arguments(self, bases: dict[Buffer, int]) -> list[list[int]]:
        """Lays the workspace out as a header, the temporaries, and each thread's scratch."""
        tensors = [
            [leaf for leaf in launch.flattened[0] if isinstance(leaf, Tensor)] for _, launch in self.steps
        ]
        temporaries = [
            [t.buffer for t in used if not t.is_constant and t.buffer not in bases] for used in tensors
        ]
        offsets, arena_bytes = place(temporaries, ALIGNMENT)
        header = _aligned(8 * (r.BASES + r.BASE_ARRAYS + len(bases)))
        scratch_offsets: dict[object, int] = {}
        per_thread = 0
        for _, launch in self.steps:
            end = 0
            for leaf in {
                leaf.block: leaf for leaf in launch.flattened[0] if isinstance(leaf, Scratch)
            }.values():
                scratch_offsets[leaf.block] = end
                end += _aligned(leaf.count * leaf.dtype.itemsize)
            per_thread = max(per_thread, end)
        self._workspace_bytes = header + arena_bytes + per_thread * self._threads

        def locate(leaf: Tensor | Scratch | Status | Routine) -> tuple[int, ...]:
            if isinstance(leaf, Routine):
                return (native.address_of(leaf),)
            if isinstance(leaf, Status):
                return r.BASE_WORKSPACE, 8 * r.STATUS_FAILED, 0
            if isinstance(leaf, Scratch):
                return r.BASE_WORKSPACE, header + arena_bytes + scratch_offsets[leaf.block], per_thread
            if leaf.buffer.data is not None:
                return r.BASE_ABSOLUTE, leaf.buffer.data.ctypes.data + leaf.byte_offset, 0
            if leaf.buffer in bases:
                return bases[leaf.buffer], leaf.byte_offset, 0
            return r.BASE_WORKSPACE, header + offsets[leaf.buffer] + leaf.byte_offset, 0

        return [launch.encode(locate) for _, launch in self.steps]

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace(len(self._outputs))
        if workspace.nbytes < self._workspace_bytes:
            workspace.reserve(self._workspace_bytes)
        if WORKERS.threads < self._threads:
            WORKERS.grow(self._threads)
        outputs: list[np.ndarray] = []
        for shape, dtype, nbytes in self._outputs:
            if nbytes < REUSE_OUTPUTS_FROM_BYTES:
                outputs.append(np.empty(shape, dtype))
            else:
                outputs.append(workspace.outputs[len(outputs)].array(shape, dtype, nbytes))
        failed = self._run((self._words, workspace.arena, *inputs, *outputs))
        if failed >= 0:
            raise InputError(
                bad_index(self.steps[failed][0], int(workspace.arena.view(np.int64)[r.STATUS_INDEX]))
            )
        self._workspaces.append(workspace)
        return outputs
