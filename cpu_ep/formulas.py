"""Compiles a formula to a routine that evaluates it on a block of rows and columns.

A model has dozens of formulas. They go straight to LLVM, which takes a twentieth of Numba's time, and the
kernels that call them (maps, and the GEMM for its epilogue) are compiled once for all.
"""

import contextlib
from collections.abc import Iterator

import llvmlite.binding as llvm
from llvmlite import ir

from cpu_ep import target
from cpu_ep.kernels.emitter import VectorEmitter
from cpu_ep.launch import Routine
from cpu_ep.records import ENTRY
from tercet.formula_llvm import element_type

_WORD = ir.IntType(64)
_CONSTANT_STRIDES = {"unit": 1, "same": 0}


def build(routine: Routine) -> bytes:
    machine = target.machine()
    module = llvm.parse_assembly(str(_module(routine)))
    module.triple, module.data_layout = target.TRIPLE, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _module(routine: Routine) -> ir.Module:
    """entry(addresses, rows, row_strides, columns, column_strides), where tables count bytes."""
    module, table = ir.Module(), _WORD.as_pointer()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [table, _WORD, table, _WORD, table]), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    addresses, rows, row_strides, columns, column_strides = entry.args
    operands = []
    for position, (dtype, how) in enumerate(zip(routine.types, routine.access)):
        address, down, along = (
            builder.load(builder.gep(words, [_WORD(position)]))
            for words in (addresses, row_strides, column_strides)
        )
        down, along = (builder.sdiv(stride, _WORD(dtype.itemsize)) for stride in (down, along))
        along = _WORD(_CONSTANT_STRIDES[how]) if how in _CONSTANT_STRIDES else along
        operands.append((builder.inttoptr(address, element_type(dtype).as_pointer()), down, along))

    tile = (routine.lanes if "across" in routine.access else 1, routine.lanes)
    fits = (builder.icmp_signed(">=", extent, _WORD(side)) for extent, side in zip((rows, columns), tile))
    with builder.if_else(builder.and_(*fits)) as branches:
        for branch, (height, lanes) in zip(branches, (tile, (1, 1))):
            with branch, _cover(builder, rows, height) as row, _cover(builder, columns, lanes) as column:
                corners = [
                    (
                        builder.gep(start, [builder.add(builder.mul(row, down), builder.mul(column, along))]),
                        down,
                        along,
                    )
                    for start, down, along in operands
                ]
                _evaluate(VectorEmitter(builder, lanes), routine, corners, height)
    builder.ret_void()
    return module


@contextlib.contextmanager
def _cover(builder: ir.IRBuilder, extent: ir.Value, step: int) -> Iterator[ir.Value]:
    """Loops over an extent of at least one step. The last step is moved back to fit, and redoes some results."""
    before, body, last = builder.block, builder.append_basic_block(), builder.sub(extent, _WORD(step))
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_WORD)
    index.add_incoming(_WORD(0), before)
    yield builder.select(builder.icmp_signed("<", index, last), index, last) if step > 1 else index
    index.add_incoming(builder.add(index, _WORD(step)), builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", index, last), body, after)
    builder.position_at_end(after)


def _evaluate(emit: VectorEmitter, routine: Routine, corners: list[tuple], height: int) -> None:
    """One tile. An operand that lies across it is read or written by columns, through a transpose."""
    operands = []
    for dtype, how, (corner, down, along) in zip(routine.types, routine.access, corners):
        turned = how == "across" and height > 1
        starts = [emit.step(corner, along if turned else down, line) for line in range(height)]
        operands.append((dtype, starts, 1 if turned else _CONSTANT_STRIDES.get(how, along), turned))
    tiles = []
    for dtype, starts, stride, turned in operands[1:]:
        tile = [emit.from_storage(emit.read(start, stride), dtype) for start in starts]
        tiles.append(emit.transpose(tile) if turned else tile)
    results = [emit.formula(routine.formula, [tile[row] for tile in tiles]) for row in range(height)]
    dtype, starts, stride, turned = operands[0]
    for start, result in zip(starts, emit.transpose(results) if turned else results):
        emit.write(start, emit.to_storage(result, dtype), stride)
