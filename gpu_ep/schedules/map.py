"""Maps: a memset, a pack for each thread, or tiles through shared memory where an operand lies across y."""

import math
from typing import NamedTuple

from gpu_ep.schedules.context import Context, widest_pack
from gpu_ep.steps import SECTOR_BYTES, THREADS, Divisor, Fixed, Kernel, Launch, Memset, Step, View, ceil_div
from tercet import dtypes
from tercet.formula import Formula, Term
from tercet.primitives import Map
from tercet.tensor import Order, Tensor, collapse

# A flat map this long is worth a second launch for the few elements that do not fill a pack.
SPLIT_ELEMENTS = 1 << 16
# Elements of a tile for each thread. Large tiles waste less at their edges, and small ones make more blocks.
LARGE_PASSES, SMALL_PASSES = 16, 4
# These keep a block within 48 KB of shared memory.
MAX_STAGED, LARGE_TILE_ITEM_BYTES = 4, 8
# The padding of a tile's columns adds at most one slot to this many.
PADDED_HEIGHT = 4


class Tile(NamedTuple):
    rows: int
    columns: int
    height: Divisor
    width: Divisor
    # From one column to the next in shared memory. Odd, so that a row is spread over the banks.
    pitch: int


def copy(source: Tensor, y: Tensor, context: Context) -> list[Step]:
    """For schedules that need an operand in another layout or type."""
    return schedule(Map("", Formula.of(lambda x: x.cast(y.dtype), [source.dtype]), (source,), y), context)


def fill(y: Tensor, value: float, context: Context) -> list[Step]:
    return schedule(Map("", Formula.constant(value, y.dtype), (), y), context)


def dense(x: Tensor, order: Order, context: Context, alignment: int = 1) -> tuple[Tensor, list[Step]]:
    """x dense in this axis order and at a multiple of `alignment` bytes, and the steps that make it so."""
    if x.is_dense(order) and x.byte_offset % alignment == 0:
        return x, []
    if x.is_constant:
        return context.relaid(x, order), []
    y = Tensor.empty(x.shape, x.dtype, order)
    return y, copy(x, y, context)


def relaid_like(operand: Tensor, leader: Tensor, context: Context) -> Tensor:
    """A weight that lies across the leader as one that does not, made once. Any other operand as it is."""
    if not operand.is_constant:
        return operand
    own = operand.view(
        [n if stride else 1 for n, stride in zip(operand.shape, operand.strides)], operand.strides
    )
    steps = [abs(own.strides[axis]) for axis in leader.order if own.shape[axis] > 1]
    # A table that is read at overlapping places would grow.
    if steps == sorted(steps, reverse=True) or own.size * own.dtype.itemsize > own.buffer.nbytes:
        return operand
    return context.relaid(own, leader.order).broadcast_to(operand.shape)


def schedule(primitive: Map, context: Context) -> list[Step]:
    formula, y = primitive.formula, primitive.y
    tensors = [y, *(relaid_like(operand, y, context) for operand in primitive.operands)]
    if primitive.is_copy and tensors[0].dtype == tensors[1].dtype:
        # Moving bits keeps the payload of a NaN, and one kernel serves every type of a size.
        tensors = [tensor.as_bits() for tensor in tensors]
        formula = Formula.of(lambda x: x, [tensors[0].dtype])
    y, *operands = _in_order_of_y(tensors)
    if not operands and formula == Formula.constant(0, y.dtype) and y.is_dense():
        return [Memset(y)]
    if (rows := _crossing_axis(y, operands)) is not None:
        return [_tiled(formula, y, operands, rows, context)]
    whole = y.size - y.size % widest_pack([y, *operands])
    parts = [(0, whole), (whole, y.size - whole)] if y.rank == 1 and SPLIT_ELEMENTS <= whole < y.size else []
    pieces = [[tensor.slice(0, *part) for tensor in (y, *operands)] for part in parts] or [[y, *operands]]
    return [_strided(formula, *piece) for piece in pieces]


def _in_order_of_y(tensors: list[Tensor]) -> list[Tensor]:
    """The same elements on as few axes as possible, along which y runs forwards and from outer to inner."""
    for axis, (extent, stride) in enumerate(zip(tensors[0].shape, tensors[0].strides)):
        if stride < 0:
            tensors = [tensor.slice(axis, extent - 1, extent, -1) for tensor in tensors]
    tensors = [tensor.permute(tensors[0].order) for tensor in tensors]
    shape, strides = collapse(tensors[0].shape, *(tensor.strides for tensor in tensors))
    return [tensor.view(shape or (1,), steps or (1,)) for tensor, steps in zip(tensors, strides)]


def _strides(*strides: int) -> tuple[int | Fixed, ...]:
    """Only the pattern of broadcasting is compiled in."""
    return tuple(stride or Fixed(0) for stride in strides)


def _strided(formula: Formula, y: Tensor, *operands: Tensor) -> Launch:
    walked = [tensor for tensor in (y, *operands) if tensor.strides[-1]]
    lanes = 1
    # Packs gain little on masks and indices, and would make their kernels depend on a sentence's length.
    if all(tensor.strides[-1] == 1 and tensor.dtype != dtypes.INT64 for tensor in walked):
        lanes = widest_pack(walked, y.shape[-1], *(step for tensor in walked for step in tensor.strides[:-1]))

    def view(tensor: Tensor) -> View:
        *outer, inner = tensor.strides
        last = Fixed(inner * lanes) if inner in (0, 1) else inner
        return View(tensor, (*_strides(*outer), last), Fixed(int(inner != 0)))

    extents = (*y.shape[:-1], y.shape[-1] // lanes)
    packs, kernel = math.prod(extents), Kernel.of("map", "strided", formula=formula, lanes=lanes)
    return Launch.over(
        packs, kernel, view(y), tuple(map(view, operands)), tuple(map(Divisor, extents[1:])), packs
    )


def _crosses(operand: Tensor, axis: int) -> bool:
    """Whether the operand is walked best along this axis, and y is not."""
    steps = [abs(stride) for stride in operand.strides]
    return 0 < steps[axis] < steps[-1] and steps[axis] == min(step for step in steps if step)


def _crossing_axis(y: Tensor, operands: list[Tensor]) -> int | None:
    """The axis that an operand wants innermost, unless the matrices are too small to occupy a block."""
    axes = (axis for operand in operands for axis in range(y.rank - 1) if _crosses(operand, axis))
    return next((axis for axis in axes if y.shape[axis] * y.shape[-1] >= THREADS), None)


def _sector_use(tensor: Tensor, along: int, across: int, run: int, runs: int) -> float:
    """About how much of its sectors a tile uses, if it is `runs` runs of `run` adjacent elements."""
    size, pitch = tensor.dtype.itemsize, abs(tensor.strides[across])
    if run == tensor.shape[along] == pitch:
        run, pitch = run * runs, 0
    alignment = math.gcd(SECTOR_BYTES, run * size, pitch * size, tensor.byte_offset)
    return run * size / (run * size + SECTOR_BYTES - alignment)


def _tile_shape(y: Tensor, crossed: Tensor, capacity: int) -> tuple[int, int]:
    """The height and width that waste the fewest sectors, and then the fewest threads."""
    rows, columns = y.shape[-2:]

    def sides(extent: int) -> set[int]:
        return {min(extent, 1 << power) for power in range(capacity.bit_length())}

    def merit(shape: tuple[int, int]) -> tuple[float, int]:
        height, width = shape
        sectors = _sector_use(crossed, -2, -1, height, width) * _sector_use(y, -1, -2, width, height)
        busy = rows * columns / (ceil_div(rows, height) * ceil_div(columns, width) * capacity)
        return round(sectors**4 * busy, 2), min(shape)

    return max(sorted((h, w) for h in sides(rows) for w in sides(columns) if h * w <= capacity), key=merit)


def _tiled(formula: Formula, y: Tensor, operands: list[Tensor], axis: int, context: Context) -> Launch:
    staged = [i for i, operand in enumerate(operands) if _crosses(operand, axis)][:MAX_STAGED]
    order = staged + [i for i in range(len(operands)) if i not in staged]

    def reordered(*terms: Term) -> Term:
        return formula(*(terms[order.index(i)] for i in range(len(terms))))

    axes = [other for other in range(y.rank - 1) if other != axis] + [axis, y.rank - 1]
    y, operands = y.permute(axes), [operands[i].permute(axes) for i in order]
    types = tuple(operand.dtype for operand in operands)
    *batch, rows, columns = y.shape
    large = LARGE_PASSES * THREADS
    fits = sum(dtype.itemsize for dtype in types[: len(staged)]) <= LARGE_TILE_ITEM_BYTES
    is_large = fits and 2 * rows * columns > large and y.size >= large * context.sm_count
    passes = LARGE_PASSES if is_large else SMALL_PASSES
    height, width = _tile_shape(y, operands[0], passes * THREADS)
    tiles = (*batch, ceil_div(rows, height), ceil_div(columns, width))

    def view(tensor: Tensor) -> View:
        *outer, down, along = tensor.strides
        return View(tensor, _strides(*outer, down * height, along * width, down, along))

    kernel = Kernel.of(
        "map",
        "tiled",
        formula=Formula.of(reordered, types),
        staged_types=types[: len(staged)],
        passes=passes,
        slots=passes * THREADS * (PADDED_HEIGHT + 1) // PADDED_HEIGHT,
    )
    views = tuple(map(view, operands))
    tile = Tile(rows, columns, Divisor(height), Divisor(width), height | (height >= PADDED_HEIGHT))
    arguments = (view(y), views[: len(staged)], views[len(staged) :], tuple(map(Divisor, tiles[1:])), tile)
    return Launch(kernel, (math.prod(tiles),), (THREADS,), arguments)
