"""Runs compiled PTX in NumPy, and reports what a GPU would let pass silently.

    memory = Memory()
    x = memory.allocate(4096)
    stats = launch(parse(ptx), memory, grid=(4, 1, 1), block=(256, 1, 1), args=[np.uint64(x)])

`syntax` reads the text, `instructions` turns each instruction into a closure, `flow` arranges the closures
in basic blocks, and `scheduler` moves groups of threads through them.
"""

from .errors import (
    BarrierDivergenceError,
    EmulatorError,
    LaunchError,
    MisalignedError,
    OutOfBoundsError,
    ParseError,
    RaceError,
    RunawayError,
    TrapError,
    UninitialisedError,
    UnknownInstructionError,
)
from .launcher import launch
from .memory import Memory
from .program import Program, parse
from .stats import Stats, Traffic
from .syntax import Instruction

__all__ = [
    "BarrierDivergenceError",
    "EmulatorError",
    "Instruction",
    "LaunchError",
    "Memory",
    "MisalignedError",
    "OutOfBoundsError",
    "ParseError",
    "Program",
    "RaceError",
    "RunawayError",
    "Stats",
    "Traffic",
    "TrapError",
    "UninitialisedError",
    "UnknownInstructionError",
    "launch",
    "parse",
]
