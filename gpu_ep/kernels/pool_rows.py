"""Pooling in registers, for NCHW rows that are whole packs."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gpu_ep.kernels.arithmetic import Operand, add, apply
from gpu_ep.kernels.binding import Pointer, Value, intrinsic
from gpu_ep.kernels.intrinsics import (
    inside,
    shuffle,
    static,
    store,
    thread_in_block,
    thread_index,
    unravel,
    where,
)
from gpu_ep.kernels.pool_reducers import Partial, combine, finish, nothing, paired, unpaired
from gpu_ep.kernels.pool_windows import (
    CHANNEL,
    COLUMN,
    Result,
    counted_taps,
    halved,
    scalars,
    taps_of,
    vector,
    window_reader,
)
from gpu_ep.schedules.pool_arguments import Reducer
from gpu_ep.steps import WARP


def _borrowed(builder: ir.IRBuilder, pack: Value, thread: Value) -> Value:
    """Another thread's pack. The compiler drops the shuffles of lanes that go unused."""
    if pack.dtype.itemsize != 2:
        return shuffle(builder, pack, thread)
    return unpaired(builder, shuffle(builder, paired(builder, pack), thread))


@intrinsic
def _along_row(
    builder: ir.IRBuilder, reducer: Reducer, across: Any, x: Pointer, column: Value, own: Result
) -> Value:
    """The outputs that belong to the pack at `column`, from that pack and those of the threads beside it."""
    ((pack, _), height), pad = own, across.pads[COLUMN]
    lanes, blank = len(pack.lanes), nothing(builder, reducer, x, 1)

    @functools.cache
    def neighbour(distance: int) -> list[Value]:
        if not distance:
            return scalars(pack)
        thread = apply("and", builder, add(builder, thread_in_block(builder), distance), WARP - 1)
        is_in_row = inside(builder, add(builder, column, distance * lanes), across.inputs[COLUMN])
        return scalars(where(builder, is_in_row, _borrowed(builder, pack, thread), blank[0]))

    @functools.cache
    def reduced(offsets: tuple[int, ...]) -> Partial:
        if len(offsets) > 1:
            return combine(builder, reducer, *map(reduced, halved(offsets)))
        distance, lane = divmod(offsets[0] - pad, lanes)
        return neighbour(distance)[lane], blank[1]

    outputs = []
    for output in range(lanes // across.strides[COLUMN]):
        taps = taps_of(across, COLUMN, output)
        divisor: Operand = height * len(taps) if isinstance(height, int) else height
        if reducer.counted:
            width = counted_taps(builder, across, COLUMN, add(builder, column, taps[0] - pad), pack.dtype)
            divisor = apply("mul", builder, height, width)
        outputs.append(finish(builder, reducer, reduced(taps)[0], divisor))
    return Value(outputs[0].dtype, [output.lanes[0] for output in outputs])


def packed(reducer: Reducer, lanes: int, stride: int, before: int, writers: int) -> Callable[..., None]:
    """A thread reduces one pack of columns down the window, and then along it, with no shared memory.

    Columns beyond its pack come from its neighbours by shuffle. For that, warps overlap: only `writers`
    threads have outputs, and the `before` threads ahead of them and the rest behind merely lend.
    `down` describes the rows as pixels whose channels are the columns, and `across` the pool itself.
    """
    read_windows, how = window_reader(reducer, (1, 1, 1), lanes), static(reducer)
    share = lanes // stride

    def kernel(x: Any, y: Any, down: Any, across: Any, packs: Any, count: Any) -> None:
        warp, lane = divmod(thread_index(), WARP)
        number = warp * writers + lane - before
        first = vector(unravel(min(max(number, 0), count - 1), packs)) * vector((1, 1, 1, 1, lanes))
        (own,) = read_windows(
            down, x, down.x_strides, vector((0, 0, 0, 0, 0)), vector(down.inputs) - 1, first
        )
        outputs = _along_row(how, across, x, first[CHANNEL], own)
        if inside(lane - before, writers) & (number < count):
            store(y, number * share, outputs)

    return kernel
