"""Binds an instruction's operands once, so that running it involves no text."""

import re
from collections.abc import Callable

from .datatypes import PRED, S64, SIGNED, TYPES, U32, U64, UNSIGNED, Array, DType, bits, poison
from .errors import ParseError, UnknownInstructionError
from .spaces import GENERIC_OFFSETS
from .syntax import Instruction, Label, Register, Variable, literal
from .threads import SPECIAL_REGISTERS, Group, Registers

Reader = Callable[[Registers], Array]
Writer = Callable[[Registers, Array], None]
Step = Callable[[Group], None]
Function = Callable[..., Array]

ADDRESS = re.compile(r"\[?([^+\-\]]+)\+?(-?\w+)?\]?")


class Decoder:
    """One instruction being decoded. It notes which registers are used, and which modifiers are not."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.operands = instruction.operands
        self.name, *suffixes = instruction.opcode.split(".")
        self.types = [suffix for suffix in suffixes if suffix in TYPES]
        self.modifiers = [suffix for suffix in suffixes if suffix not in TYPES]
        self.reads: dict[str, DType] = {}
        self.writes: set[str] = set()

    @property
    def dtype(self) -> DType:
        if not self.types:
            raise self.unknown()
        return TYPES[self.types[-1]]

    def unknown(self) -> UnknownInstructionError:
        return UnknownInstructionError(f"{self.instruction}: {self.instruction.opcode} is not emulated")

    def take(self, *choices: str) -> str | None:
        """Consume the first modifier that is among `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        modifier = self.take(*choices)
        if modifier is None:
            raise self.unknown()
        return modifier

    def label(self, name: str) -> Label:
        label = self.instruction.scope.find(name)
        if not isinstance(label, Label):
            raise ParseError(f"{self.instruction}: {name} is not a label")
        return label

    def register(self, name: str) -> Register:
        register = self.instruction.scope.find(name)
        if not isinstance(register, Register):
            raise ParseError(f"{self.instruction}: {name} is not a register")
        return register

    def source(self, operand: str, dtype: DType) -> Reader:
        if operand[0] == "!":
            read = self.source(operand[1:], dtype)
            return lambda registers: ~read(registers)
        if operand in SPECIAL_REGISTERS:
            return self.read(Register(operand, U32), dtype)
        if operand[0] in "-0123456789":
            constant = literal(operand, dtype)
            return lambda registers: constant
        name, offset = self.split_address(operand)
        symbol = self.instruction.scope.find(name)
        if isinstance(symbol, Variable):
            return self.source(str(symbol.address + offset), dtype)
        if isinstance(symbol, Register) and not offset:
            return self.read(symbol, dtype)
        raise UnknownInstructionError(f"{self.instruction}: unknown operand {operand}")

    def read(self, register: Register, dtype: DType) -> Reader:
        key = register.key
        self.reads[key] = register.dtype
        if register.dtype.itemsize != dtype.itemsize:
            width = UNSIGNED[dtype.itemsize]
            return lambda registers: bits(registers[key]).astype(width).view(dtype)

        def read(registers: Registers) -> Array:
            values = registers[key]
            return values if values.dtype is dtype else values.view(dtype)

        return read

    def target(self, operand: str, dtype: DType) -> Writer:
        if operand == "_":
            return lambda registers, values: None
        return self.write(self.register(operand), dtype)

    def write(self, register: Register, dtype: DType) -> Writer:
        key = register.key
        self.writes.add(key)
        if register.dtype.itemsize == dtype.itemsize:
            return lambda registers, values: registers.__setitem__(key, values)
        # A narrow result is extended to fill its register, by its sign if it has one.
        narrow = (SIGNED if dtype.kind == "i" else UNSIGNED)[dtype.itemsize]
        wide = UNSIGNED[register.dtype.itemsize]
        return lambda registers, values: registers.__setitem__(key, values.view(narrow).astype(wide))

    def target_and_predicate(self, dtype: DType) -> tuple[Writer, Writer]:
        """The destinations of `d|p`, where `|p` is optional."""
        value, _, predicate = self.operands[0].partition("|")
        return self.target(value, dtype), self.target(predicate or "_", PRED)

    def split_address(self, operand: str) -> tuple[str, int]:
        match = ADDRESS.fullmatch(operand)
        if not match:
            raise ParseError(f"{self.instruction}: cannot read the operand {operand}")
        return match[1], int(match[2] or "0", 0)

    def address(self, operand: str, space: str | None) -> Reader:
        """Reads `[base+offset]` as a generic address."""
        base, offset = self.split_address(operand)
        symbol = self.instruction.scope.find(base)
        window = GENERIC_OFFSETS[symbol.space if isinstance(symbol, Variable) else space or "global"]
        if isinstance(symbol, Register) and symbol.dtype.itemsize < U64.itemsize:
            read, wrapping = self.read(symbol, U32), literal(str(offset), U32)
            return lambda registers: (read(registers) + wrapping).astype(S64) + window
        read = self.source(base, S64)
        displacement = offset + window
        return (lambda registers: read(registers) + displacement) if displacement else read

    def compute(self, function: Function, result: DType, *sources: DType) -> Step:
        """The usual shape of an instruction: `d = function(a, b, ...)`."""
        if len(self.operands) != len(sources) + 1:
            raise self.unknown()
        reads = [self.source(text, dtype) for text, dtype in zip(self.operands[1:], sources, strict=True)]
        write = self.target(self.operands[0], result)
        if len(reads) == 1:
            (a,) = reads
            return lambda group: write(group.registers, function(a(group.registers)))
        if len(reads) == 2:
            a, b = reads
            return lambda group: write(group.registers, function(a(group.registers), b(group.registers)))
        return lambda group: write(group.registers, function(*[read(group.registers) for read in reads]))


def initial_value(key: str, dtype: DType) -> Callable[..., Array]:
    """What a register holds on entry. NVVM reads undefined registers on purpose, so that is no error."""
    undefined = poison(dtype)
    return SPECIAL_REGISTERS.get(key, lambda batch: undefined)
