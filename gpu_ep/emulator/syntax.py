"""Reads PTX text into one flat list of instructions, with calls inlined and names scoped."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np

from .datatypes import F32, F64, TYPES, UNSIGNED, Array, DType, is_float
from .errors import ParseError, UnknownInstructionError

# Each variable has a window of its own, so running off its end faults and does not reach a neighbour.
VARIABLE_WINDOW = 1 << 22
SPACE_BASES = {"shared": 1 << 28, "local": 1 << 29, "const": 1 << 30}
MAX_CALL_DEPTH = 16

IGNORED = re.compile(
    r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:version|target|address_size|file|loc)\b[^\n]*|\.section\b[^{]*\{[^}]*\}",
    re.DOTALL | re.MULTILINE,
)
FUNCTION = re.compile(
    r"(?:\.\w+\s+)*?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<opening>[{;])"
)
STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
DECLARATION = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([^=]+)(?:=(.*))?", re.DOTALL)
INSTRUCTION = re.compile(r"(?:@(!?[\w%$]+) )?([a-z][\w.:]*) ?(.*)")
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")


@dataclass(frozen=True)
class Register:
    key: str
    dtype: DType


@dataclass(frozen=True)
class Parameter:
    key: str
    nbytes: int
    position: int | None = None  # among the kernel's arguments; None for those of an inlined call


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    address: int
    nbytes: int | None  # None for dynamic shared memory
    contents: bytes = b""


@dataclass(eq=False)
class Label:
    position: int = 0  # of the instruction that follows
    targets: tuple[str, ...] = ()  # of a `.branchtargets` table


Symbol = Register | Parameter | Variable | Label


@dataclass
class Scope:
    number: int
    parent: Scope | None
    symbols: dict[str, Symbol] = field(default_factory=dict)
    register_families: dict[str, DType] = field(default_factory=dict)  # declared as `%r<8>`

    def find(self, name: str) -> Symbol | None:
        if name in self.symbols:
            return self.symbols[name]
        dtype = self.register_families.get(name.rstrip("0123456789"))
        if dtype is not None:
            return Register(f"{name}@{self.number}", dtype)
        return self.parent.find(name) if self.parent else None


@dataclass(frozen=True, eq=False)
class Instruction:
    line: int
    text: str
    opcode: str  # with its modifiers, such as "div.u32"
    operands: tuple[str, ...] = field(repr=False)
    guard: str | None = field(repr=False)
    scope: Scope = field(repr=False)

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def __str__(self) -> str:
        return f"line {self.line} `{self.text}`"


def literal(text: str, dtype: DType) -> Array:
    """A PTX constant as a one-element array."""
    value: Array
    if text[:2].lower() in ("0f", "0d"):
        written = F32 if text[1] in "fF" else F64
        value = np.array([int(text[2:], 16)], UNSIGNED[written.itemsize]).view(written)
        return value.view(dtype) if written.itemsize == dtype.itemsize else value.astype(dtype)
    if is_float(dtype):
        return np.array([float(text)]).astype(dtype)
    digits = text.rstrip("U")
    integer = int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    return np.array([integer % 2**64], np.uint64).astype(dtype)


def split_list(text: str) -> list[str]:
    """The items of `{a, b}` or `(a, b)`; a bare operand is a list of one."""
    return [item.strip() for item in text.strip().strip("{}()").split(",") if item.strip()]


class Module:
    """The kernel of a PTX module: its name, parameters, variables and instructions."""

    def __init__(self, text: str) -> None:
        self.instructions: list[Instruction] = []
        self.variables: list[Variable] = []
        self._text = IGNORED.sub(lambda match: "\n" * match[0].count("\n"), text)
        self._scope_numbers = itertools.count()
        self._globals = self._new_scope(None)
        self._functions: dict[str, re.Match[str]] = {}
        self._read_top_level()

        entries = [function for function in self._functions.values() if function["kind"] == "entry"]
        if len(entries) != 1:
            raise ParseError(f"expected one .entry, found {len(entries)}")
        entry = entries[0]
        self.name: str = entry["name"]
        self.thread_limits = {
            directive: [int(extent) for extent in split_list(extents)]
            for directive, extents in re.findall(r"\.(maxntid|reqntid)([\d\s,]+)", entry["directives"])
        }
        scope = self._new_scope(self._globals)
        self.parameters: list[Parameter] = []
        for position, declaration in enumerate(split_list(entry["parameters"] or "")):
            name, nbytes = _name_and_size(declaration)
            self.parameters.append(Parameter(name, nbytes, position))
            scope.symbols[name] = self.parameters[-1]
        self._read_body(entry, scope, depth=0)
        self.instructions.append(Instruction(self._text.count("\n"), "ret", "ret", (), None, scope))

    def _new_scope(self, parent: Scope | None) -> Scope:
        return Scope(next(self._scope_numbers), parent)

    def _read_top_level(self) -> None:
        position = 0
        while start := re.compile(r"\S").search(self._text, position):
            if function := FUNCTION.match(self._text, start.start()):
                position = function.end()
                if function["opening"] == "{":
                    self._functions[function["name"]] = function
                    position = self._end_of_body(position)
            elif (end := self._text.find(";", position)) >= 0:
                self._declare(self._text[start.start() : end], self._globals)
                position = end + 1
            else:
                raise ParseError(f"cannot read {self._text[start.start() :][:60]!r}")

    def _end_of_body(self, position: int) -> int:
        depth = 1
        for brace in re.compile("[{}]").finditer(self._text, position):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.end()
        raise ParseError("a function's body is not closed")

    def _read_body(self, function: re.Match[str], outermost: Scope, depth: int) -> None:
        scope, position = outermost, function.end()
        line = self._text.count("\n", 0, position) + 1
        label = Label()
        end = outermost.symbols["<end>"] = Label()
        while statement := STATEMENT.match(self._text, position):
            first_line = line + self._text.count("\n", position, statement.start(statement.lastgroup or 0))
            line += statement[0].count("\n")
            position = statement.end()
            text = " ".join((statement["text"] or "").split())
            if statement["brace"] == "{":
                scope = self._new_scope(scope)
            elif statement["brace"] and scope is outermost:
                end.position = len(self.instructions)
                return
            elif statement["brace"]:
                scope = scope.parent or outermost
            elif statement["label"]:
                label = scope.symbols[statement["label"]] = Label(len(self.instructions))
            elif text.startswith(".branchtargets"):
                label.targets = tuple(split_list(text.removeprefix(".branchtargets")))
            elif text.startswith("."):
                self._declare(text, scope)
            elif text:
                self._add_instruction(text, first_line, scope, depth)
        raise ParseError(f"line {line}: a statement is not terminated")

    def _add_instruction(self, text: str, line: int, scope: Scope, depth: int) -> None:
        match = INSTRUCTION.fullmatch(text)
        if not match:
            raise ParseError(f"line {line}: cannot read `{text}`")
        guard, opcode, operand_text = match.groups()
        operands = tuple(OPERAND.findall(operand_text.replace(" ", "")))
        instruction = Instruction(line, text, opcode, operands, guard, scope)
        if instruction.name == "call" and not guard:
            self._inline(instruction, depth + 1)
        elif instruction.name == "ret" and depth:
            self.instructions.append(Instruction(line, text, "bra", ("<end>",), guard, scope))
        else:
            self.instructions.append(instruction)

    def _inline(self, call: Instruction, depth: int) -> None:
        function = self._functions.get(next(name for name in call.operands if name[0] != "("))
        if function is None or depth > MAX_CALL_DEPTH:
            raise UnknownInstructionError(f"{call}: external, indirect and recursive calls are not emulated")
        formals = split_list(function["results"] or "") + split_list(function["parameters"] or "")
        actuals = [name for operand in call.operands if operand[0] == "(" for name in split_list(operand)]
        scope = self._new_scope(self._globals)
        for formal, actual in zip(formals, actuals, strict=True):
            symbol = call.scope.find(actual)
            if symbol is None:
                raise ParseError(f"{call}: {actual} is not declared")
            scope.symbols[_name_and_size(formal)[0]] = symbol
        self._read_body(function, scope, depth)

    def _declare(self, text: str, scope: Scope) -> None:
        if text.startswith(".pragma"):
            return
        qualifiers, dtype, names, initialiser = _split_declaration(text)
        if "reg" in qualifiers:
            for name in split_list(names):
                if "<" in name:
                    scope.register_families[name.partition("<")[0]] = dtype
                else:
                    scope.symbols[name] = Register(f"{name}@{scope.number}", dtype)
            return
        name, nbytes = _name_and_size(text)
        if "param" in qualifiers:
            scope.symbols[name] = Parameter(f"{name}@{scope.number}", nbytes)
            return
        # Module-level .global arrays are libdevice's lookup tables, so they are read-only too.
        space = next((space for space in ("shared", "local") if space in qualifiers), "const")
        dynamic = space == "shared" and "extern" in qualifiers
        # All dynamic shared arrays start at the same address.
        variable = next((other for other in self.variables if dynamic and other.nbytes is None), None)
        if variable is None:
            contents = b"".join(literal(item, dtype).tobytes() for item in split_list(initialiser))
            address = SPACE_BASES[space] + sum(
                VARIABLE_WINDOW + (other.nbytes or 0) // VARIABLE_WINDOW * VARIABLE_WINDOW
                for other in self.variables
                if other.space == space
            )
            variable = Variable(name, space, address, None if dynamic else nbytes or len(contents), contents)
            self.variables.append(variable)
        scope.symbols[name] = variable


def _split_declaration(text: str) -> tuple[list[str], DType, str, str]:
    match = DECLARATION.fullmatch(text.strip())
    qualifiers = re.findall(r"\.(\w+)", match[1]) if match else []
    types = [TYPES[qualifier] for qualifier in qualifiers if qualifier in TYPES]
    if not match or not types or {"v2", "v4"} & set(qualifiers):
        raise ParseError(f"cannot read the declaration `{text[:80]}`")
    return qualifiers, types[0], match[2].strip(), match[3] or ""


def _name_and_size(declaration: str) -> tuple[str, int]:
    _, dtype, name, _ = _split_declaration(declaration)
    extents = [int(extent or 0) for extent in re.findall(r"\[(\d*)\]", name)]
    return name.partition("[")[0].strip(), dtype.itemsize * math.prod(extents)
