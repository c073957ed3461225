"""Arranges decoded instructions in basic blocks, ordered so that diverged threads meet again early."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .datatypes import PRED, U32, DType
from .decoder import Decoder, Reader, Step
from .instructions import decode
from .instructions.warp import member_mask
from .syntax import Instruction


class Ending(enum.Enum):
    BRANCH = enum.auto()  # to the only successor, or the one that `selector` picks
    BARRIER = enum.auto()
    EXIT = enum.auto()


@dataclass(eq=False)
class BasicBlock:
    last: Instruction
    instructions: list[Instruction] = field(default_factory=list)  # those that count as issued
    steps: list[tuple[Step, Decoder]] = field(default_factory=list)
    ending: Ending = Ending.BRANCH
    selector: Reader | None = None
    successors: list[BasicBlock] = field(default_factory=list)
    members: Reader | None = None  # the lanes that must all be here before the block runs
    control_reads: dict[str, DType] = field(default_factory=dict)
    live: dict[str, DType] = field(default_factory=dict)  # on entry
    code: list[tuple[Step, Instruction, tuple[str, ...]]] = field(default_factory=list)  # with what dies
    position: int = 0
    in_loop: bool = False


def build_blocks(instructions: Sequence[Instruction]) -> list[BasicBlock]:
    """The reachable blocks in scheduling order, entry first."""
    entry = _connect(instructions)
    reachable = _postorder(entry, None, set())
    blocks = list(_schedule([entry], set(reachable)))
    for position, block in enumerate(blocks):
        block.position = position
    _find_live_registers(blocks)
    return blocks


def _targets(instruction: Instruction) -> list[int]:
    decoder = Decoder(instruction)
    if instruction.name == "bra":
        return [decoder.label(instruction.operands[0]).position]
    if instruction.name == "brx":
        return [decoder.label(name).position for name in decoder.label(instruction.operands[1]).targets]
    return []


def _is_barrier(instruction: Instruction) -> bool:
    words = set(instruction.opcode.split(".")) - {"cta", "aligned"}
    return words in ({"bar", "sync"}, {"barrier", "sync"}) and len(instruction.operands) == 1


def _connect(instructions: Sequence[Instruction]) -> BasicBlock:
    starts = {0}
    for position, instruction in enumerate(instructions):
        starts.update(_targets(instruction))
        if instruction.guard or instruction.name in ("bra", "brx", "ret", "exit") or _is_barrier(instruction):
            starts.add(position + 1)
        if "sync" in instruction.opcode.split("."):
            starts.add(position)
    blocks = {start: BasicBlock(instructions[start]) for start in starts if start < len(instructions)}

    block = blocks[0]
    for position, instruction in enumerate(instructions):
        block = body = blocks.get(position, block)
        block.last = instruction
        block.instructions.append(instruction)
        following = [blocks[position + 1]] if position + 1 in blocks else []
        targets = [blocks[target] for target in _targets(instruction)]
        if instruction.guard:
            # A guard becomes a branch around the instruction.
            body = targets[0] if instruction.name == "bra" else BasicBlock(instruction)
            _select(block, instruction.guard, PRED, [*following, body])
            if instruction.name == "bra":
                continue
        body.successors = targets or following
        if instruction.name == "brx":
            _select(body, instruction.operands[0], U32, targets)
        elif instruction.name in ("ret", "exit"):
            body.ending, body.successors = Ending.EXIT, []
        elif _is_barrier(instruction):
            body.ending = Ending.BARRIER
        elif instruction.name != "bra":
            decoder = Decoder(instruction)
            body.steps.append((decode(decoder), decoder))
            body.members = body.members or member_mask(decoder)
    return blocks[0]


def _select(block: BasicBlock, operand: str, dtype: DType, successors: list[BasicBlock]) -> None:
    decoder = Decoder(block.last)
    block.selector = decoder.source(operand, dtype)
    block.control_reads = decoder.reads
    block.successors = successors


def _postorder(root: BasicBlock, within: set[BasicBlock] | None, seen: set[BasicBlock]) -> list[BasicBlock]:
    order = []
    seen.add(root)
    stack = [(root, reversed(root.successors))]
    while stack:
        for successor in stack[-1][1]:
            if successor not in seen and (within is None or successor in within):
                seen.add(successor)
                stack.append((successor, reversed(successor.successors)))
                break
        else:
            order.append(stack.pop()[0])
    return order


def _schedule(roots: Sequence[BasicBlock], within: set[BasicBlock]) -> Iterator[BasicBlock]:
    """Topological order with each loop kept together, whatever order the compiler laid the blocks out in.

    Running the earliest block first then holds threads at a join or loop exit until the rest arrive.
    Loops are the strongly connected components, found by Kosaraju's method.
    """
    seen: set[BasicBlock] = set()
    order: list[BasicBlock] = []
    for root in roots:
        if root in within and root not in seen:
            order += _postorder(root, within, seen)
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in order}
    for block in order:
        for successor in within.intersection(block.successors):
            predecessors[successor].append(block)

    placed: set[BasicBlock] = set()
    for head in reversed(order):
        if head in placed:
            continue
        placed.add(head)
        component = [head]
        for block in component:
            unplaced = set(predecessors[block]) - placed
            placed |= unplaced
            component += unplaced
        yield head
        if len(component) > 1 or head in head.successors:
            for block in component:
                block.in_loop = True
            yield from _schedule(head.successors, set(component[1:]))


def _find_live_registers(blocks: Sequence[BasicBlock]) -> None:
    """Only live registers are copied when a group splits, and dead ones are dropped to stay in cache."""
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = dict(block.control_reads)
            for successor in block.successors:
                live |= successor.live
            block.code = []
            for step, decoder in reversed(block.steps):
                dying = tuple(key for key in decoder.writes.union(decoder.reads) if key not in live)
                block.code.append((step, decoder.instruction, dying))
                for key in decoder.writes:
                    live.pop(key, None)
                live |= decoder.reads
            block.code.reverse()
            changed |= len(live) != len(block.live)
            block.live = live
