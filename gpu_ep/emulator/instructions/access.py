"""Loads and stores."""

from collections.abc import Callable, Iterator

import numpy as np

from ..datatypes import Array
from ..decoder import Decoder, Step
from ..races import Access
from ..spaces import CELLS, GENERIC_OFFSETS, INITIALISED, Region
from ..syntax import Parameter, Register, split_list
from ..threads import Group

ORDERINGS = ("volatile", "relaxed", "acquire", "release", "acq_rel")
HINTS = ("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "cta", "cluster", "gpu", "sys")
Locator = Callable[[Group], Iterator[tuple[Region, Array, Array | slice]]]


def locator(decoder: Decoder, operand: str, size: int, access: Access) -> Locator:
    """Finds, checks and counts the cells that an instruction's threads address."""
    space = "shared" if decoder.take("shared::cta") else decoder.take(*GENERIC_OFFSETS)
    decoder.modifiers = [
        modifier
        for modifier in decoder.modifiers
        if modifier not in HINTS and modifier[:4] not in ("L1::", "L2::")
    ]
    if size not in CELLS:
        raise decoder.unknown()
    read_address, instruction = decoder.address(operand, space), decoder.instruction

    def locate(group: Group) -> Iterator[tuple[Region, Array, Array | slice]]:
        addresses = group.per_thread(read_address(group.registers))
        if group.batch.counter:
            group.batch.counter.record(instruction, group, addresses, size)
        return group.batch.spaces.resolve(group, space, addresses, size, access)

    return locate


def _elements(decoder: Decoder, operand: str) -> list[str]:
    elements = split_list(operand)
    if len(elements) != int((decoder.take("v2", "v4", "v8") or "v1")[1]):
        raise decoder.unknown()
    return elements


def decode_load(decoder: Decoder) -> Step:
    dtype = decoder.dtype
    writes = [decoder.target(element, dtype) for element in _elements(decoder, decoder.operands[0])]
    count, size = len(writes), len(writes) * dtype.itemsize
    if decoder.take("param"):
        fetch = _parameter_fetcher(decoder, count)
    else:
        access = Access.ATOMIC_READ if decoder.take(*ORDERINGS) else Access.READ
        locate = locator(decoder, decoder.operands[1], size, access)

        def fetch(group: Group) -> list[Array]:
            loaded = np.empty(group.threads.size, CELLS[size])
            for region, cells, who in locate(group):
                group.batch.spaces.require_initialised(group.threads[who], region, cells, size)
                loaded[who] = region.data.view(CELLS[size]).take(cells)
            values = loaded.view(dtype)
            return [values] if count == 1 else [values[position::count].copy() for position in range(count)]

    def load(group: Group) -> None:
        for write, values in zip(writes, fetch(group), strict=True):
            write(group.registers, values)

    return load


def decode_store(decoder: Decoder) -> Step:
    dtype = decoder.dtype
    reads = [decoder.source(element, dtype) for element in _elements(decoder, decoder.operands[1])]
    size = len(reads) * dtype.itemsize
    if decoder.take("param"):
        slots = _call_slots(decoder, decoder.operands[0], len(reads))
        moves = [(read, decoder.write(slot, dtype)) for read, slot in zip(reads, slots, strict=True)]

        def pass_to_call(group: Group) -> None:
            for read, write in moves:
                write(group.registers, read(group.registers))

        return pass_to_call
    access = Access.ATOMIC_WRITE if decoder.take(*ORDERINGS) else Access.WRITE
    locate = locator(decoder, decoder.operands[0], size, access)

    def store(group: Group) -> None:
        values = np.empty((group.threads.size, len(reads)), dtype)
        for position, read in enumerate(reads):
            values[:, position] = read(group.registers)
        stored = values.reshape(-1).view(CELLS[size])
        for region, cells, who in locate(group):
            region.data.view(CELLS[size])[cells] = stored[who]
            region.initialised.view(CELLS[size])[cells] = INITIALISED[size]

    return store


def _parameter(decoder: Decoder, operand: str, count: int) -> tuple[Parameter, range]:
    """The parameter that an operand names, and the offset of each element."""
    name, offset = decoder.split_address(operand)
    parameter, size = decoder.instruction.scope.find(name), decoder.dtype.itemsize
    if not isinstance(parameter, Parameter) or not 0 <= offset <= parameter.nbytes - count * size:
        raise decoder.unknown()
    return parameter, range(offset, offset + count * size, size)


def _call_slots(decoder: Decoder, operand: str, count: int) -> list[Register]:
    """Calls are inlined, so their arguments and results are registers."""
    parameter, offsets = _parameter(decoder, operand, count)
    whole = CELLS[parameter.nbytes] if count == 1 and parameter.nbytes == 4 else decoder.dtype
    return [Register(f"{parameter.key}+{offset}", whole) for offset in offsets]


def _parameter_fetcher(decoder: Decoder, count: int) -> Callable[[Group], list[Array]]:
    dtype = decoder.dtype
    parameter, offsets = _parameter(decoder, decoder.operands[1], count)
    position = parameter.position
    if position is None:
        reads = [decoder.read(slot, dtype) for slot in _call_slots(decoder, decoder.operands[1], count)]
        return lambda group: [read(group.registers) for read in reads]
    spans = [slice(offset, offset + dtype.itemsize) for offset in offsets]
    return lambda group: [group.batch.arguments[position][span].view(dtype) for span in spans]


DECODERS = {"ld": decode_load, "ldu": decode_load, "st": decode_store}
