"""Runs one batch of blocks: always the group of threads that is at the earliest basic block."""

import numpy as np

from . import races
from .datatypes import PRED, Array
from .errors import BarrierDivergenceError, EmulatorError, OutOfBoundsError, RunawayError
from .flow import BasicBlock, Ending
from .program import Program, readable_name
from .stats import Stats
from .threads import Batch, Group, merge

Waiting = dict[int, list[Group]]  # by the position of a basic block


class Scheduler:
    def __init__(self, program: Program, batch: Batch, stats: Stats, max_steps: int) -> None:
        self._program = program
        self._batch = batch
        self._stats = stats
        self._max_steps = max_steps
        self._steps = 0
        self._instruction = program.blocks[0].last  # the one to blame
        registers = {key: value(batch) for key, value in program.initial_values.items()}
        self._runnable: Waiting = {0: [Group(batch, batch.layout.threads, registers)]}
        self._at_collective: Waiting = {}
        self._at_barrier: Waiting = {}
        self._running = np.ones(batch.layout.threads.size, np.bool_)
        self._running_lanes: Array | None = None

    def run(self) -> None:
        try:
            while self._runnable or self._release_collectives() or self._release_barriers():
                block = self._program.blocks[min(self._runnable)]
                groups = self._runnable.pop(block.position) + self._at_collective.pop(block.position, [])
                if block.ending is Ending.EXIT and not block.code:
                    for group in groups:  # not worth merging
                        self._retire(group)
                    self._count(block, Group(self._batch, np.concatenate([g.threads for g in groups]), {}))
                elif ready := self._admit(block, merge(groups, block.live)):
                    self._execute(block, ready)
        except EmulatorError as error:
            where = f"{self._instruction}, {self._batch.describe(int(error.thread))}"
            raise type(error)(f"kernel {readable_name(self._program.name)}, {where}: {error}") from None

    def _execute(self, block: BasicBlock, group: Group) -> None:
        registers = group.registers
        for step, self._instruction, dying in block.code:
            step(group)
            for key in dying:
                del registers[key]
        self._count(block, group)
        if block.ending is Ending.EXIT:
            self._retire(group)
        elif block.ending is Ending.BARRIER:
            self._at_barrier.setdefault(block.position, []).append(group)
        elif block.selector is None:
            self._send(group, block.successors[0])
        else:
            self._branch(group, block.selector(registers), block.successors)

    def _count(self, block: BasicBlock, group: Group) -> None:
        self._instruction = block.last
        issued = len(block.instructions)
        self._stats.thread_instructions += issued * group.threads.size
        self._stats.warp_instructions += issued * group.warp_count
        self._steps += issued
        if self._steps > self._max_steps:
            raise RunawayError(f"still running after {self._max_steps} instructions", group.threads[0])

    def _send(self, group: Group, block: BasicBlock) -> None:
        self._runnable.setdefault(block.position, []).append(group)

    def _retire(self, group: Group) -> None:
        self._running[group.threads] = False
        self._running_lanes = None

    def _branch(self, group: Group, choices: Array, successors: list[BasicBlock]) -> None:
        if choices.dtype == PRED:
            taken = np.count_nonzero(choices)
            if taken in (0, choices.size):
                self._send(group, successors[bool(taken)])
            else:
                for chosen, successor in zip((~choices, choices), successors, strict=True):
                    self._send(group.select(chosen, successor.live), successor)
            return
        choices = group.per_thread(choices)
        if choices.max() >= len(successors):
            raise OutOfBoundsError(f"no branch target {choices.max()}", group.threads[choices.argmax()])
        for choice in np.unique(choices):
            self._send(group.select(choices == choice, successors[choice].live), successors[choice])

    def _missing_members(self, block: BasicBlock, group: Group) -> Array:
        """For each thread, the lanes it names that are neither here nor finished."""
        assert block.members
        if self._running_lanes is None:
            self._running_lanes = Group(self._batch, self._running.nonzero()[0], {}).lane_mask()
        return block.members(group.registers) & (self._running_lanes & ~group.lane_mask())[group.warps]

    def _admit(self, block: BasicBlock, group: Group) -> Group | None:
        """The threads that may run the block now. Those whose warp collective is incomplete wait."""
        if block.members is None:
            return group
        outsiders = (block.members(group.registers) >> group.lanes) & 1 == 0
        if outsiders.any():
            self._instruction = block.code[0][1]
            thread = group.threads[outsiders.argmax()]
            raise BarrierDivergenceError("the thread is not in its own member mask", thread)
        waiting = self._missing_members(block, group) != 0
        if not waiting.any():
            return group
        self._at_collective[block.position] = [group.select(waiting, block.live)]
        return None if waiting.all() else group.select(~waiting, block.live)

    def _release_collectives(self) -> bool:
        """Nothing else can run, so a missing lane has either finished or will never come."""
        for position, (group,) in self._at_collective.items():
            if not self._missing_members(self._program.blocks[position], group).all():
                self._runnable[position] = []
        if self._at_collective and not self._runnable:
            position, (group,) = self._at_collective.popitem()
            block = self._program.blocks[position]
            self._instruction = block.code[0][1]
            missing = self._missing_members(block, group)[0]
            raise BarrierDivergenceError(f"lanes {missing:#010x} never arrive", group.threads[0])
        return bool(self._runnable)

    def _release_barriers(self) -> bool:
        block_size = self._batch.layout.block_size
        for position, groups in self._at_barrier.items():
            block = self._program.blocks[position]
            group = merge(groups, block.successors[0].live)
            arrived = np.bincount(group.blocks)[group.blocks]
            if arrived.min() < block_size:
                self._instruction = block.last
                message = f"only {arrived.min()} of the block's {block_size} threads reach this barrier"
                raise BarrierDivergenceError(message, group.threads[arrived.argmin()])
            group.restamp(races.after_barrier)
            self._send(group, block.successors[0])
        self._at_barrier.clear()
        return bool(self._runnable)
