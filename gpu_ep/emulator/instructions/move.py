"""Moves between registers and address spaces, and instructions without a result."""

from ..datatypes import UNSIGNED
from ..decoder import Decoder, Step
from ..errors import TrapError
from ..spaces import GENERIC_OFFSETS
from ..syntax import split_list
from ..threads import Group


def decode_mov(decoder: Decoder) -> Step:
    """A plain move, or packing `{a, b}` into one register with the first lowest, or the reverse."""
    dtype = decoder.dtype
    targets, sources = map(split_list, decoder.operands)
    if len(targets) == len(sources) == 1:
        read, write = decoder.source(sources[0], dtype), decoder.target(targets[0], dtype)
        return lambda group: write(group.registers, read(group.registers))
    whole, part = UNSIGNED[dtype.itemsize], UNSIGNED[dtype.itemsize // max(len(targets), len(sources))]
    reads = [decoder.source(source, part if len(sources) > 1 else whole) for source in sources]
    writes = [decoder.target(target, part if len(targets) > 1 else whole) for target in targets]
    shift = 8 * part.itemsize

    def pack(group: Group) -> None:
        packed = reads[0](group.registers).astype(whole)
        for position, read in enumerate(reads[1:], 1):
            packed = packed | read(group.registers).astype(whole) << shift * position
        writes[0](group.registers, packed)

    def unpack(group: Group) -> None:
        packed = reads[0](group.registers)
        for position, write in enumerate(writes):
            write(group.registers, (packed >> shift * position).astype(part))

    return pack if len(sources) > 1 else unpack


def decode_cvta(decoder: Decoder) -> Step:
    to_space, offset = decoder.take("to"), GENERIC_OFFSETS[decoder.require(*GENERIC_OFFSETS)]
    if not offset:
        return decode_mov(decoder)
    return decoder.compute(lambda a: a - offset if to_space else a + offset, decoder.dtype, decoder.dtype)


def decode_trap(decoder: Decoder) -> Step:
    def trap(group: Group) -> None:
        raise TrapError("the kernel trapped", group.threads[0])

    return trap


def decode_no_effect(decoder: Decoder) -> Step:
    """Every access is visible at once, so fences and hints have nothing to do."""
    decoder.modifiers.clear()
    return lambda group: None


DECODERS = {
    "mov": decode_mov,
    "cvta": decode_cvta,
    "trap": decode_trap,
    **dict.fromkeys(("membar", "fence", "prefetch", "prefetchu", "nanosleep"), decode_no_effect),
}
