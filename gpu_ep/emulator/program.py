"""A kernel, decoded and ready to launch any number of times."""

import re

from .decoder import initial_value
from .errors import ParseError
from .flow import build_blocks
from .syntax import Instruction, Module


class Program:
    def __init__(self, module: Module) -> None:
        self.name = module.name
        self.parameters = module.parameters
        self.variables = module.variables
        self.thread_limits = module.thread_limits
        self.instructions = module.instructions[:-1]  # without the implicit `ret`
        self.static_shared_bytes = sum(
            variable.nbytes or 0 for variable in module.variables if variable.space == "shared"
        )
        self.blocks = build_blocks(module.instructions)
        self.initial_values = {key: initial_value(key, dtype) for key, dtype in self.blocks[0].live.items()}

    def loop_instructions(self) -> list[Instruction]:
        """The instructions that one thread may execute more than once, in the order of the text."""
        looping = {
            instruction for block in self.blocks if block.in_loop for instruction in block.instructions
        }
        return [instruction for instruction in self.instructions if instruction in looping]


def readable_name(symbol: str) -> str:
    """The dotted Python name within one of Numba's mangled symbols; any other name as it is."""
    parts = []
    rest = symbol.removeprefix("_ZN")
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return ".".join(parts) or symbol


def parse(text: str) -> Program:
    """Decode a PTX module with one `.entry`. Anything that is not emulated is an error here, not later."""
    module = Module(text)
    try:
        return Program(module)
    except ParseError as error:
        raise type(error)(f"kernel {readable_name(module.name)}, {error}") from None
