"""Integer, bit and predicate arithmetic."""

import numpy as np

from ..datatypes import PRED, S64, U32, U64, Array, DType, bits
from ..decoder import Decoder, Function, Step
from ..syntax import Register
from ..threads import Group

CARRY = Register("<carry>", PRED)
LOW_WORD = 0xFFFFFFFF
REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def width(values: Array) -> int:
    return 8 * values.itemsize


def doubled(dtype: DType) -> DType:
    return np.dtype(f"{dtype.kind}{min(2 * dtype.itemsize, 8)}")


def multiply_wide(a: Array, b: Array) -> Array:
    wide = doubled(a.dtype)
    return a.astype(wide) * b.astype(wide)


def multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (multiply_wide(a, b) >> width(a)).astype(a.dtype)
    x, y = bits(a), bits(b)
    x_low, x_high, y_low, y_high = x & LOW_WORD, x >> 32, y & LOW_WORD, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    high = x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & LOW_WORD) >> 32)
    if a.dtype.kind == "i":
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


def divide(a: Array, b: Array) -> Array:
    """Truncates. PTX leaves division by zero unspecified; all ones makes a use of it conspicuous."""
    if a.dtype.kind == "i" and (a.min() < 0 or b.min() < 0):
        a = a - np.fmod(a, b)
    return a // b if b.all() else np.where(b == 0, ~b, a // b)


def shift_left(a: Array, amount: Array) -> Array:
    # Like PTX, NumPy shifts everything out when the amount reaches the width.
    return a << np.minimum(amount, width(a)).astype(a.dtype)


def shift_right(a: Array, amount: Array) -> Array:
    return a >> np.minimum(amount, width(a)).astype(a.dtype)


def join_words(low: Array, high: Array) -> Array:
    return high.astype(U64) << 32 | low


def funnel_left(low: Array, high: Array, amount: Array) -> Array:
    return (join_words(low, high) << amount >> 32).astype(U32)


def funnel_right(low: Array, high: Array, amount: Array) -> Array:
    return (join_words(low, high) >> amount).astype(U32)


def low_bits(count: Array, dtype: DType) -> Array:
    return ~shift_left(~np.zeros(1, dtype), count)


def extract_field(a: Array, start: Array, length: Array) -> Array:
    start, length = start & 0xFF, length & 0xFF
    mask = low_bits(length, a.dtype)
    field = shift_right(a, start) & mask
    if a.dtype.kind == "u":
        return field
    negative = (shift_right(field, length - 1) & 1 != 0) & (length != 0)
    negative |= (field < 0) & (length != 0)
    return np.where(negative, field | ~mask, field)


def insert_field(field: Array, base: Array, start: Array, length: Array) -> Array:
    mask = shift_left(low_bits(length & 0xFF, base.dtype), start & 0xFF)
    return base & ~mask | shift_left(field, start & 0xFF) & mask


def permute_bytes(low: Array, high: Array, selectors: Array) -> Array:
    source = join_words(low, high)
    result: Array = np.zeros(1, U32)
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (source >> 8 * (selector & 7)).astype(U32) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


def bit_length(a: Array) -> Array:
    smeared = bits(a)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(smeared).astype(U32)


def highest_bit(a: Array) -> Array:
    """The position of the highest bit that is not a sign bit, or all ones."""
    return bit_length(np.where(a < 0, ~a, a)) - 1


def normalising_shift(a: Array) -> Array:
    position = highest_bit(a)
    return np.where(position == LOW_WORD, position, width(a) - 1 - position)


def reverse_bits(a: Array) -> Array:
    return REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype)


def lookup_logic(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, U32)
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | term * (table >> row & 1)
    return result


def clamp_to_int32(a: Array) -> Array:
    return a.clip(-(2**31), 2**31 - 1).astype(np.int32)


# The signature gives the result, then the sources: t is the instruction's type, w twice as wide, u is u32.
OPERATIONS: dict[str, tuple[str, Function]] = {
    "add": ("t tt", np.add),
    "sub": ("t tt", np.subtract),
    "add.sat": ("t tt", lambda a, b: clamp_to_int32(a.astype(S64) + b)),
    "sub.sat": ("t tt", lambda a, b: clamp_to_int32(a.astype(S64) - b)),
    "mul.lo": ("t tt", np.multiply),
    "mul.hi": ("t tt", multiply_high),
    "mul.wide": ("w tt", multiply_wide),
    "mad.lo": ("t ttt", lambda a, b, c: a * b + c),
    "mad.hi": ("t ttt", lambda a, b, c: multiply_high(a, b) + c),
    "mad.wide": ("w ttw", lambda a, b, c: multiply_wide(a, b) + c),
    "mul24.lo": ("t tt", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8)),
    "sad": ("t ttt", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
    "div": ("t tt", divide),
    "rem": ("t tt", lambda a, b: a - divide(a, b) * b),
    "abs": ("t t", np.abs),
    "neg": ("t t", np.negative),
    "min": ("t tt", np.minimum),
    "max": ("t tt", np.maximum),
    "min.relu": ("t tt", lambda a, b: np.maximum(np.minimum(a, b), 0)),
    "max.relu": ("t tt", lambda a, b: np.maximum(np.maximum(a, b), 0)),
    "and": ("t tt", np.bitwise_and),
    "or": ("t tt", np.bitwise_or),
    "xor": ("t tt", np.bitwise_xor),
    "not": ("t t", np.invert),
    "cnot": ("t t", lambda a: (a == 0).astype(a.dtype)),
    "lop3": ("t tttt", lookup_logic),
    "shl": ("t tu", shift_left),
    "shr": ("t tu", shift_right),
    "shf.l.wrap": ("t ttu", lambda a, b, amount: funnel_left(a, b, amount & 31)),
    "shf.r.wrap": ("t ttu", lambda a, b, amount: funnel_right(a, b, amount & 31)),
    "shf.l.clamp": ("t ttu", lambda a, b, amount: funnel_left(a, b, np.minimum(amount, 32))),
    "shf.r.clamp": ("t ttu", lambda a, b, amount: funnel_right(a, b, np.minimum(amount, 32))),
    "bfe": ("t tuu", extract_field),
    "bfi": ("t ttuu", insert_field),
    "prmt": ("t ttt", permute_bytes),
    "popc": ("u t", lambda a: np.bitwise_count(a).astype(U32)),
    "clz": ("u t", lambda a: width(a) - bit_length(a)),
    "bfind": ("u t", highest_bit),
    "bfind.shiftamt": ("u t", normalising_shift),
    "brev": ("t t", reverse_bits),
}


def decode(decoder: Decoder) -> Step:
    if decoder.name in ("addc", "subc", "madc") or "cc" in decoder.modifiers:
        return _decode_with_carry(decoder)
    operation = OPERATIONS.get(".".join([decoder.name, *decoder.modifiers]))
    if operation is None:
        raise decoder.unknown()
    decoder.modifiers.clear()
    signature, function = operation
    dtypes = {"t": decoder.dtype, "u": U32}
    if "w" in signature:
        dtypes["w"] = doubled(decoder.dtype)
    return decoder.compute(function, *(dtypes[letter] for letter in signature.replace(" ", "")))


def _decode_with_carry(decoder: Decoder) -> Step:
    """Multi-word arithmetic, which libdevice uses to reduce large angles."""
    name = decoder.name.removesuffix("c")
    if name not in ("add", "sub", "mad"):
        raise decoder.unknown()
    multiply = OPERATIONS[f"mul.{decoder.require('lo', 'hi')}"][1] if name == "mad" else None
    reads = [decoder.source(operand, decoder.dtype) for operand in decoder.operands[1:]]
    read_carry = decoder.source("0", PRED) if name == decoder.name else decoder.read(CARRY, PRED)
    write = decoder.target(decoder.operands[0], decoder.dtype)
    write_carry = decoder.write(CARRY, PRED) if decoder.take("cc") else decoder.target("_", PRED)

    def step(group: Group) -> None:
        values = [read(group.registers) for read in reads]
        a, b = bits(multiply(*values[:2]) if multiply else values[0]), bits(values[-1])
        carry = read_carry(group.registers)
        result = a - b - carry if name == "sub" else a + b + carry
        wrapped = result > a if name == "sub" else result < a
        write(group.registers, result)
        write_carry(group.registers, wrapped | (carry & (result == a)))

    return step
