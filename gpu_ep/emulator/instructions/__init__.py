"""The instruction set. Each module has a table by instruction name; add an instruction with a row there.

Branches, returns and block barriers shape the control flow, and are in `flow` instead.
"""

from ..datatypes import FLOATS, PAIRS
from ..decoder import Decoder, Step
from ..errors import ParseError
from . import access, atomic, compare, convert, floating, integer, move, warp

DECODERS = (
    access.DECODERS | atomic.DECODERS | compare.DECODERS | convert.DECODERS | move.DECODERS | warp.DECODERS
)


def decode(decoder: Decoder) -> Step:
    on_floats = any(name in FLOATS or name in PAIRS for name in decoder.types)
    arithmetic = floating.decode if on_floats else integer.decode
    try:
        step = DECODERS.get(decoder.name, arithmetic)(decoder)
    except (IndexError, ValueError) as error:
        raise ParseError(f"{decoder.instruction}: malformed operands") from error
    if decoder.modifiers:  # ignoring one would give wrong results silently
        raise decoder.unknown()
    return step
