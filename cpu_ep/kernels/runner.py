"""The loop that runs a plan, and the workers that help it. Neither holds the GIL.

Each thread has its own run of a step's chunks, so that it meets the same data from step to step, and takes
from the others' runs once it is done. The caller can therefore finish a step alone, and never waits for a
worker to wake.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from cpu_ep import records as r
from cpu_ep import target
from cpu_ep.kernels.intrinsics import Pointer, PointerType, call, helper, instruction
from tercet.dtypes import INT64

# About a third of a millisecond, which outlasts the Python between two calls.
SPINS_BEFORE_SLEEP = 12_000
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
_WORD = ir.IntType(64)


@instruction
def words(_: Any, address: Any) -> Any:
    return PointerType(INT64)(types.int64), lambda _, builder, __, args: builder.inttoptr(
        args[0], _WORD.as_pointer()
    )


@instruction
def atomic(_: Any, op: Any, pointer: Any, value: Any) -> Any:
    """ "add" or "xchg". Returns the value before."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(op.literal_value, args[1], args[2], "seq_cst")

    return types.int64(op, pointer, types.int64), codegen


@instruction
def atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.load_atomic(args[0], "seq_cst", 8)


@instruction
def pause(_: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = "pause" if target.IS_X86 else "isb" if target.TRIPLE.startswith(("aarch64", "arm64")) else ""
        builder.asm(ir.FunctionType(ir.VoidType(), []), text, "", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), codegen


@helper
def work(pool: Pointer, thread: int) -> None:
    step = words(pool[r.POOL_STEP])
    items, chunks, threads = step[r.STEP_ITEMS], step[r.STEP_CHUNKS], step[r.STEP_THREADS]
    for turn in range(threads):
        owner = (thread + turn) % threads
        next_chunk = pool + r.POOL_SEATS + owner * r.LINE + r.SEAT_NEXT_CHUNK
        end = (owner + 1) * chunks // threads
        while atomic_load(next_chunk) < end:
            chunk = atomic("add", next_chunk, 1)
            if chunk < end:
                first, last = chunk * items // chunks, (chunk + 1) * items // chunks
                call(step[r.STEP_ENTRY], step[r.STEP_ARGUMENTS], pool[r.POOL_BASES], thread, first, last)


@helper
def share(pool: Pointer, step_address: int, bases: int) -> None:
    step = words(step_address)
    threads = step[r.STEP_THREADS]
    pool[r.POOL_STEP], pool[r.POOL_BASES], pool[r.POOL_THREADS] = step_address, bases, threads
    for thread in range(threads):
        pool[r.POOL_SEATS + thread * r.LINE + r.SEAT_NEXT_CHUNK] = thread * step[r.STEP_CHUNKS] // threads
    pool[r.POOL_JOBS] += 1
    pool[r.POOL_RESTING] = 0
    atomic("xchg", pool + r.POOL_OPEN_JOB, pool[r.POOL_JOBS])
    for thread in range(1, threads):
        seat = pool + r.POOL_SEATS + thread * r.LINE
        if atomic_load(seat + r.SEAT_ASLEEP) and atomic("xchg", seat + r.SEAT_ASLEEP, 0):
            call(pool[r.POOL_RELEASE], seat[r.SEAT_LOCK])
    work(pool, 0)
    atomic("xchg", pool + r.POOL_OPEN_JOB, 0)
    while atomic_load(pool + r.POOL_ACTIVE):
        pause()


def run_plan() -> Callable[..., int]:
    def run(arrays: int) -> int:
        """Takes a Python tuple of NumPy arrays: the plan, the workspace, the inputs and the outputs.

        Returns the step that found a bad index, or -1.
        """
        items = words(arrays + _TUPLE_ITEMS)
        plan_address, workspace_address = words(items[0] + _ARRAY_DATA)[0], words(items[1] + _ARRAY_DATA)[0]
        plan, workspace, bases = (
            words(plan_address),
            words(workspace_address),
            workspace_address + 8 * r.BASES,
        )
        workspace[r.STATUS_FAILED] = workspace[r.BASES + r.BASE_ABSOLUTE] = 0
        for index in range(1 + plan[r.PLAN_ARRAYS]):
            workspace[r.BASES + r.BASE_WORKSPACE + index] = words(items[1 + index] + _ARRAY_DATA)[0]
        pool, failed = words(plan[r.PLAN_POOL]), -1
        for index in range(plan[r.PLAN_STEPS]):
            step_address = plan_address + 8 * (r.PLAN_HEADER + index * r.STEP_WORDS)
            step = words(step_address)
            # While another call has the workers, this one runs on its own thread.
            if step[r.STEP_THREADS] > 1 and not atomic("xchg", pool + r.POOL_BUSY, 1):
                share(pool, step_address, bases)
                atomic("xchg", pool + r.POOL_BUSY, 0)
            else:
                call(step[r.STEP_ENTRY], step[r.STEP_ARGUMENTS], bases, 0, 0, step[r.STEP_ITEMS])
            if workspace[r.STATUS_FAILED]:
                failed = index
                break
        return failed

    return run


def worker() -> Callable[..., None]:
    def serve(pool_address: int, thread: int) -> None:
        pool = words(pool_address)
        seat = pool + r.POOL_SEATS + thread * r.LINE
        done = spins = 0
        while atomic_load(seat + r.SEAT_LOCK):
            job = atomic_load(pool + r.POOL_OPEN_JOB)
            if job and job != done:
                done = job
                # The job's owner waits for every active worker, so a job that is still open stays valid.
                atomic("add", pool + r.POOL_ACTIVE, 1)
                if atomic_load(pool + r.POOL_OPEN_JOB) == job and thread < pool[r.POOL_THREADS]:
                    work(pool, thread)
                    spins = 0
                atomic("add", pool + r.POOL_ACTIVE, -1)
            elif spins < SPINS_BEFORE_SLEEP and not atomic_load(pool + r.POOL_RESTING):
                spins += 1
                pause()
            else:
                atomic("xchg", seat + r.SEAT_ASLEEP, 1)
                call(pool[r.POOL_ACQUIRE], seat[r.SEAT_LOCK], 1)
                spins = 0

    return serve
