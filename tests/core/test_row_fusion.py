"""Row fusion apart from any kernel: each `Rows` is spelt out again as its definition says, and run on the CPU."""

import math
from dataclasses import replace

import numpy as np
import pytest
import support
from row_graphs import random_chain
from support import model, normal

import tercet
from cpu_ep.provider import CpuProvider
from tercet import dtypes
from tercet.ops.reducing import pooled, reduced, scalar
from tercet.ops.trace import Trace
from tercet.plan import lowering
from tercet.plan.fuse_rows import fuse_rows
from tercet.plan.rows import Rows
from tercet.tensor import Tensor

KINDS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}


def spelt_out(rows):
    assert not rows.lookups
    trace, shape = Trace(evaluate=None), rows.results[0].shape
    along, axes = shape[rows.row_rank :], range(rows.row_rank, len(shape))
    positions = Tensor.constant(np.arange(math.prod(along)).reshape(along))
    inputs = [positions, scalar(positions.size, dtypes.INT64), *rows.operands]

    def values(formula):
        used = sorted({int(step.detail) for step in formula.steps if step.op == "input"})
        y = Tensor.empty(shape, formula.dtype)
        return trace.map_into(
            y, lambda *terms: formula(*(terms[used.index(i) if i in used else 0] for i in range(len(inputs)))),
            *(inputs[i] for i in used or [0]),
        )  # fmt: skip

    for op, formula in rows.reductions:
        is_pool = op in ("add", "maximum") and formula.dtype.kind == "f"
        inputs.append((pooled if is_pool else reduced)(trace, KINDS[op], values(formula), axes))
    for formula, y in zip(rows.formulas, rows.results):
        value = values(formula)
        for axis in (axis for axis in axes if not y.strides[axis]):
            value, y = value.slice(axis, 0, 1), y.slice(axis, 0, 1)
        trace.copy(value, y)
    return trace.primitives


@pytest.fixture
def fused(monkeypatch):
    """The primitives of each program that the CPU provider binds, after row fusion."""
    programs = []

    def fuse_and_spell_out(program):
        programs.append(fuse_rows(program).primitives)
        parts = (spelt_out(p) if isinstance(p, Rows) else [p] for p in programs[-1])
        return replace(program, primitives=[primitive for part in parts for primitive in part])

    monkeypatch.setattr(CpuProvider, "fuses_rows", True)
    monkeypatch.setattr(lowering, "fuse_rows", fuse_and_spell_out)
    return programs


def assert_as_unfused(proto, feeds):
    unfused = support.run(
        proto, feeds, graph_optimization_level=tercet.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    for actual, expected in zip(support.run(proto, feeds), unfused, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


SEEDS = 24


def test_random_chains_give_what_they_do_unfused(fused):
    for seed in range(SEEDS):
        assert_as_unfused(*random_chain(seed))
    assert sum(isinstance(p, Rows) for program in fused for p in program) > SEEDS * 0.8


def names(program):
    return [type(primitive).__name__ for primitive in program]


def test_a_reader_in_the_middle_of_a_chain_is_moved_after_it(fused):
    proto = model("""g (float[4,6] x) => (float[4,6] y, float[4,6] sums) {
        top = ReduceMax<axes = [1]>(x)  shifted = Sub(x, top)
        first = Constant<value_int = 0>()  sums = CumSum(shifted, first)
        mean = ReduceMean<axes = [1]>(shifted)  y = Sub(shifted, mean) }""", 14)  # fmt: skip
    assert_as_unfused(proto, {"x": normal(4, 6)})
    assert names(fused[-1]) == ["Rows", "Accumulate"]


def test_a_chain_does_not_close_around_what_it_needs(fused):
    proto = model("""g (float[4,6] x) => (float[4,6] y) {
        e = Exp(x)  top = ReduceMax<axes = [1]>(e)
        first = Constant<value_int = 0>()  sums = CumSum(top, first)  y = Mul(e, sums) }""", 14)  # fmt: skip
    assert_as_unfused(proto, {"x": normal(4, 6)})
    assert names(fused[-1]) == ["Rows", "Accumulate", "Map"]


def test_a_total_that_is_spread_along_the_other_axis_is_not_fused(fused):
    proto = model("""g (float[5,5] x) => (float[5,5] y) {
        top = ReduceMax<axes = [1], keepdims = 0>(x)  y = Sub(x, top) }""", 14)  # fmt: skip
    assert_as_unfused(proto, {"x": normal(5, 5)})
    assert names(fused[-1]) == ["Pool", "Map"]
