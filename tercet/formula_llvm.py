"""Formulas as LLVM instructions. Each kernel compiler adds what its device does in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from tercet import dtypes
from tercet.formula import Formula

_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}


def element_type(dtype: np.dtype) -> ir.Type:
    """How one element is stored: 16-bit floats as their bits, a bool as a byte that is 0 or 1."""
    if dtype == dtypes.FLOAT32:
        return ir.FloatType()
    return ir.DoubleType() if dtype == dtypes.FLOAT64 else ir.IntType(8 * dtype.itemsize)


class Emitter(ABC):
    """Emits arithmetic on scalars, or on vectors of `lanes` elements, held as `dtypes.computed_as` says."""

    def __init__(self, builder: ir.IRBuilder, lanes: int | None = None) -> None:
        self.builder = builder
        self.lanes = lanes

    @abstractmethod
    def math(self, op: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
        """A function of C's maths library, by its name there ("abs" for fabs), on float32 or float64."""

    @abstractmethod
    def widen(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        """The bits of a float16 or bfloat16 as float32."""

    @abstractmethod
    def narrow(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        """A float32 as the bits of the nearest float16 or bfloat16."""

    def type_of(self, dtype: np.dtype) -> ir.Type:
        element = element_type(dtype)
        return element if self.lanes is None else ir.VectorType(element, self.lanes)

    def constant(self, value: float, dtype: np.dtype) -> ir.Value:
        dtype = dtypes.computed_as(dtype)
        element = ir.Constant(element_type(dtype), float(value) if dtype.kind == "f" else int(value))
        return element if self.lanes is None else ir.Constant(self.type_of(dtype), [element] * self.lanes)

    def formula(self, formula: Formula, inputs: Sequence[ir.Value]) -> ir.Value:
        values: list[ir.Value] = []
        for step in formula.steps:
            dtype = np.dtype(step.dtype)
            operands = [values[index] for index in step.operands]
            if step.op == "input":
                value = inputs[int(step.detail)]
            elif step.op == "constant":
                value = self.constant((float if dtype in dtypes.FLOATS else int)(step.detail), dtype)
            elif step.op == "bitcast":
                value = self.builder.bitcast(operands[0], self.type_of(dtype))
            else:
                source = dtypes.computed_as(np.dtype(formula.steps[step.operands[-1]].dtype))
                is_cast = step.op == "cast"
                value = (
                    self.cast(operands[0], source, dtype) if is_cast else self.op(step.op, source, *operands)
                )
            values.append(value)
        return values[-1]

    def compare(self, symbol: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        if dtype.kind == "f":
            return (self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered)(
                symbol, a, b
            )
        return (self.builder.icmp_signed if dtype.kind == "i" else self.builder.icmp_unsigned)(symbol, a, b)

    def op(self, op: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
        """One step, on operands of `dtype`."""
        builder, is_float = self.builder, dtype.kind == "f"
        if op in ("add", "sub", "mul") or (op == "div" and is_float):
            return getattr(builder, "f" + op if is_float else op)(*operands)
        if op in ("div", "mod", "fmod") and not is_float:
            return self._divide(op, dtype, *operands)
        if op in ("shift_left", "shift_right"):
            return self._shift(op, dtype, *operands)
        if op in _COMPARISONS:
            return builder.zext(self.compare(_COMPARISONS[op], dtype, *operands), self.type_of(dtypes.BOOL))
        if op in _BITWISE:
            return getattr(builder, _BITWISE[op])(*operands)
        if op in ("maximum", "minimum"):
            return self.extreme(">" if op == "maximum" else "<", dtype, *operands)
        if op == "where":
            return builder.select(self._is_set(operands[0], dtypes.BOOL), *operands[1:])
        if op == "neg":
            return self.op("sub", dtype, self.constant(-0.0, dtype), *operands)
        if op == "abs" and not is_float:
            negated = self.op("neg", dtype, *operands)
            return self.extreme(">", dtype, operands[0], negated) if dtype.kind == "i" else operands[0]
        return self.math(op, dtype, *operands)

    def extreme(self, symbol: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        """The larger (">") or smaller ("<") operand, or NaN if either is."""
        # This select yields `a` when either is NaN, and is one instruction on x86.
        chosen = self.builder.select(self.compare(symbol, dtype, b, a), b, a)
        if dtype.kind != "f":
            return chosen
        return self.builder.select(self.builder.fcmp_unordered("uno", b, b), b, chosen)

    def cast(self, value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        builder = self.builder
        if target in dtypes.HALVES:
            single = self._round_to_odd(value) if source == dtypes.FLOAT64 else None
            single = single or self.cast(value, source, dtypes.FLOAT32)
            return self.widen(self.narrow(single, target), target)
        wanted = self.type_of(target)
        if source == target:
            return value
        if target == dtypes.BOOL:
            return builder.zext(self._is_set(value, source), wanted)
        grows = target.itemsize > source.itemsize
        if source.kind == "f" and target.kind == "f":
            return (builder.fpext if grows else builder.fptrunc)(value, wanted)
        if source.kind == "f" and target.itemsize < 4:
            return builder.trunc(self.cast(value, source, dtypes.INT32), wanted)
        if source.kind == "f":
            return (builder.fptosi if target.kind == "i" else builder.fptoui)(value, wanted)
        if target.kind == "f":
            return (builder.sitofp if source.kind == "i" else builder.uitofp)(value, wanted)
        if target.itemsize == source.itemsize:
            return value
        extend = builder.sext if source.kind == "i" else builder.zext
        return (extend if grows else builder.trunc)(value, wanted)

    def _is_set(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        return self.compare("!=", dtype, value, self.constant(0, dtype))

    def _round_to_odd(self, value: ir.Value) -> ir.Value:
        """A float64 as a float32 that rounds to 16 bits as the float64 itself would."""
        builder, bits = self.builder, self.type_of(dtypes.INT64)
        dropped = self.constant((1 << 29) - 1, dtypes.INT64)
        raw = builder.bitcast(value, bits)
        sticky = builder.add(builder.and_(raw, dropped), dropped)
        exact = builder.and_(builder.or_(raw, sticky), self.constant(-(1 << 29), dtypes.INT64))
        return builder.fptrunc(builder.bitcast(exact, value.type), self.type_of(dtypes.FLOAT32))

    def _shift(self, op: str, dtype: np.dtype, a: ir.Value, count: ir.Value) -> ir.Value:
        """Signed integers keep their sign going right. A negative count shifts every bit out, as a large one does."""
        builder, last = self.builder, self.constant(8 * dtype.itemsize - 1, dtype)
        fits = builder.icmp_unsigned("<=", count, last)
        count = builder.select(fits, count, last)
        if op == "shift_right" and dtype.kind == "i":
            return builder.ashr(a, count)
        shifted = (builder.shl if op == "shift_left" else builder.lshr)(a, count)
        return builder.select(fits, shifted, self.constant(0, dtype))

    def _divide(self, op: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        """Integer "div" truncates, "mod" has b's sign and "fmod" has a's. A zero divisor gives 0, as in NumPy."""
        builder, signed = self.builder, dtype.kind == "i"
        zero, one = self.constant(0, dtype), self.constant(1, dtype)
        by_zero = self.compare("==", dtype, b, zero)
        # The lowest integer over -1 traps just as division by zero does.
        by_minus_one = self.compare("==", dtype, b, self.constant(-1, dtype)) if signed else by_zero
        divisor = builder.select(builder.or_(by_zero, by_minus_one), one, b)
        if op == "div":
            quotient = (builder.sdiv if signed else builder.udiv)(a, divisor)
            quotient = builder.select(by_minus_one, builder.sub(zero, a), quotient)
            return builder.select(by_zero, zero, quotient)
        if not signed:
            return builder.urem(a, divisor)
        rest = builder.srem(a, divisor)
        if op == "fmod":
            return rest
        signs_differ = self.compare("<", dtype, builder.xor(rest, divisor), zero)
        return builder.select(
            builder.and_(signs_differ, self._is_set(rest, dtype)), builder.add(rest, b), rest
        )
