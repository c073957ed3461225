"""Warp collectives. The scheduler holds threads back until all the lanes in their member mask are here."""

import numpy as np

from .. import races
from ..datatypes import PRED, S64, U32, Array, poison
from ..decoder import Decoder, Function, Reader, Step
from ..threads import WARP_SIZE, Group

LANES = np.arange(WARP_SIZE, dtype=U32)
# The lane to read from, before clamping.
SHUFFLES: dict[str, Function] = {
    "up": lambda lane, b, segment_mask: lane - b,
    "down": lambda lane, b, segment_mask: lane + b,
    "bfly": lambda lane, b, segment_mask: lane ^ b,
    "idx": lambda lane, b, segment_mask: lane & segment_mask | b & ~segment_mask,
}
VOTES: dict[str, Function] = {
    "ballot": lambda ayes, voters: ayes,
    "any": lambda ayes, voters: ayes != 0,
    "all": lambda ayes, voters: ayes == voters,
    "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
}
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def member_mask(decoder: Decoder) -> Reader | None:
    """The lanes that an instruction waits for, if it is a collective."""
    if decoder.name in DECODERS and decoder.name != "activemask":
        return decoder.source(decoder.operands[-1], U32)
    return None


def _present_members(decoder: Decoder) -> Function:
    decoder.require("sync")
    members = decoder.source(decoder.operands[-1], U32)
    return lambda group: members(group.registers) & group.lane_mask()[group.warps]


def _by_lane(group: Group, values: Array) -> Array:
    """A table of values by warp and lane."""
    table = np.zeros((group.batch.layout.warp_count, WARP_SIZE), values.dtype)
    table[group.warps, group.lanes] = values
    return table


def _to_mask(flags: Array) -> Array:
    return np.packbits(flags, axis=1, bitorder="little").view(U32)[:, 0]


def decode_shuffle(decoder: Decoder) -> Step:
    present, mode = _present_members(decoder), decoder.require(*SHUFFLES)
    a, b, c = (decoder.source(operand, U32) for operand in decoder.operands[1:4])
    write, write_in_range = decoder.target_and_predicate(U32)

    def step(group: Group) -> None:
        registers, lane = group.registers, group.lanes
        control = c(registers).astype(S64)
        segment_mask = control >> 8 & 31
        bound = lane & segment_mask | control & 31 & ~segment_mask
        source = SHUFFLES[mode](lane, b(registers).astype(S64) & 31, segment_mask)
        in_range = source >= bound if mode == "up" else source <= bound
        source = np.where(in_range, source, lane)
        values = _by_lane(group, a(registers))[group.warps, source]
        write(registers, np.where(present(group) >> source & 1, values, poison(U32)))
        write_in_range(registers, in_range)

    return step


def decode_vote(decoder: Decoder) -> Step:
    present, outcome = _present_members(decoder), VOTES[decoder.require(*VOTES)]
    read = decoder.source(decoder.operands[1], PRED)
    write = decoder.target(decoder.operands[0], decoder.dtype)

    def step(group: Group) -> None:
        voters = present(group)
        ayes = _to_mask(_by_lane(group, read(group.registers)))[group.warps] & voters
        write(group.registers, outcome(ayes, voters))

    return step


def decode_match(decoder: Decoder) -> Step:
    present, mode = _present_members(decoder), decoder.require("any", "all")
    read = decoder.source(decoder.operands[1], decoder.dtype)
    write, write_unanimous = decoder.target_and_predicate(U32)

    def step(group: Group) -> None:
        members, values = present(group), read(group.registers)
        equal = _to_mask(_by_lane(group, values)[group.warps] == values[:, None]) & members
        write(group.registers, equal if mode == "any" else equal * (equal == members))
        write_unanimous(group.registers, equal == members)

    return step


def decode_reduce(decoder: Decoder) -> Step:
    present, name, dtype = _present_members(decoder), decoder.require(*REDUCTIONS), decoder.dtype
    if dtype.kind not in "iu":
        raise decoder.unknown()
    read, write = decoder.source(decoder.operands[1], dtype), decoder.target(decoder.operands[0], dtype)
    limits = np.iinfo(dtype)
    identity = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)

    def step(group: Group) -> None:
        included = present(group)[:, None] >> LANES & 1 != 0
        values = _by_lane(group, read(group.registers))[group.warps]
        write(group.registers, REDUCTIONS[name].reduce(values, 1, dtype, where=included, initial=identity))

    return step


def decode_active_mask(decoder: Decoder) -> Step:
    write = decoder.target(decoder.operands[0], U32)
    return lambda group: write(group.registers, group.lane_mask()[group.warps])


def decode_warp_barrier(decoder: Decoder) -> Step:
    decoder.require("warp")
    decoder.require("sync")
    return lambda group: group.restamp(races.after_warp_barrier)


DECODERS = {
    "shfl": decode_shuffle,
    "vote": decode_vote,
    "match": decode_match,
    "redux": decode_reduce,
    "activemask": decode_active_mask,
    "bar": decode_warp_barrier,
}
