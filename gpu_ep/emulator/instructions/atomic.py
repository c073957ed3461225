"""Atomics. The result is always that of some serial order of the threads, found without a loop over them."""

import numpy as np

from .. import rounding
from ..datatypes import F32, PAIRS, Array, is_float
from ..decoder import Decoder, Function, Step
from ..races import Access
from ..threads import Group
from .access import ORDERINGS, locator
from .floating import flushing, on_pairs

LONG_QUEUE = 32  # a cell with more updates than this gets a scan of its own

UPDATES: dict[str, Function] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, value: value,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def scan(update: Function, guess: Function, sequence: Array) -> Array:
    """The successive values of a cell, given its first value followed by the operands."""
    # Relaxation: each pass settles at least one more value, and a good guess settles them all at once.
    history = guess(sequence)
    settled = 0
    while True:
        following = update(history[settled:-1], sequence[settled + 1 :])
        wrong = following.view(np.uint8) != history[settled + 1 :].view(np.uint8)
        if not wrong.any():
            return history
        offset = int(wrong.argmax()) // sequence.itemsize
        settled += offset + 1
        history[settled:] = guess(np.concatenate([following[offset : offset + 1], sequence[settled + 1 :]]))


def apply_serially(update: Function, guess: Function, data: Array, cells: Array, operands: Array) -> Array:
    """Update cells in the order given, and return the value that each thread found."""
    order = cells.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
    lengths = np.diff(starts, append=cells.size)
    found = np.empty_like(operands)
    long = lengths > LONG_QUEUE
    for start, length in zip(starts[long], lengths[long], strict=True):
        queue = order[start : start + length]
        history = scan(update, guess, np.concatenate([data[cells[queue[:1]]], operands[queue]]))
        found[queue], data[cells[queue[0]]] = history[:-1], history[-1]
    starts, lengths = starts[~long], lengths[~long]
    while starts.size:  # serve the head of every short queue at once
        heads = order[starts]
        found[heads] = data[cells[heads]]
        data[cells[heads]] = update(found[heads], operands[heads])
        starts, lengths = starts[lengths > 1] + 1, lengths[lengths > 1] - 1
    return found


def compare_and_swap(data: Array, cells: Array, expected: Array, desired: Array) -> Array:
    """One thread per cell changes it. Each of the others goes before or after, so as to change nothing."""
    before = data[cells]
    matching = before == expected
    changing = np.flatnonzero(matching & (desired != expected))
    winners = changing[np.unique(cells[changing], return_index=True)[1]]
    data[cells[winners]] = desired[winners]
    after = data[cells]
    goes_first = (after == expected) | (matching & (desired == expected))
    goes_first[winners] = True
    return np.where(goes_first, before, after)


def _guess(name: str, update: Function) -> Function:
    if isinstance(update, np.ufunc):
        accumulate = update.accumulate
        return lambda sequence: accumulate(sequence, dtype=sequence.dtype)
    if name in ("inc", "dec"):
        direction = 1 if name == "inc" else -1
        return lambda sequence: np.concatenate(
            [sequence[:1], (sequence[0] + direction * np.arange(1, sequence.size)) % (int(sequence[-1]) + 1)]
        ).astype(sequence.dtype)
    return np.copy


def decode_atomic(decoder: Decoder) -> Step:
    dtype, name = decoder.dtype, decoder.require("cas", *UPDATES)
    half = PAIRS.get(decoder.types[-1])
    if name != "add" and (is_float(dtype) or half is not None):
        raise decoder.unknown()
    decoder.take(*ORDERINGS)
    decoder.take("noftz")
    result, address, *operands = decoder.operands if decoder.name == "atom" else ("_", *decoder.operands)
    locate = locator(decoder, address, dtype.itemsize, Access.ATOMIC_WRITE)
    reads = [decoder.source(operand, dtype) for operand in operands[: 2 if name == "cas" else 1]]
    write = decoder.target(result, dtype)

    update = UPDATES.get(name, np.add)
    guess = _guess(name, update)
    if half is not None:
        update = on_pairs(np.add, half)
        guess = on_pairs(np.add.accumulate, half)
    flushes = dtype == F32 and "noftz" not in decoder.instruction.opcode

    def step(group: Group) -> None:
        values = [group.per_thread(read(group.registers)) for read in reads]
        found = np.empty(group.threads.size, dtype)
        for region, cells, who in locate(group):
            group.batch.spaces.require_initialised(group.threads[who], region, cells, dtype.itemsize)
            data = region.data.view(dtype)
            if name == "cas":
                found[who] = compare_and_swap(data, cells, values[0][who], values[1][who])
            elif flushes and region.space == "global":  # shared memory keeps subnormals
                found[who] = apply_serially(
                    flushing(update), guess, data, cells, rounding.flush(values[0][who])
                )
            else:
                found[who] = apply_serially(update, guess, data, cells, values[0][who])
        write(group.registers, found)

    return step


DECODERS = {"atom": decode_atomic, "red": decode_atomic}
