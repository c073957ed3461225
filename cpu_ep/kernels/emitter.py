"""How the CPU does what LLVM has no portable instruction for: 16-bit floats, maths functions and shuffles."""

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from cpu_ep import target
from cpu_ep.kernels.approximations import APPROXIMATIONS
from tercet import dtypes
from tercet.formula_llvm import Emitter, element_type

_INSTRUCTIONS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "rint": "rint",
    "trunc": "trunc",
    "copysign": "copysign",
    "fma": "fmuladd",
}
_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)
_LANE = ir.IntType(32)


class VectorEmitter(Emitter):
    lanes: int

    def call(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        module, signature = (
            self.builder.module,
            ir.FunctionType(result, [operand.type for operand in operands]),
        )
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), operands)

    def suffix(self, dtype: np.dtype) -> str:
        return f"v{self.lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"

    def math(self, op: str, dtype: np.dtype, *operands: ir.Value) -> ir.Value:
        if op == "fma" and dtype.kind != "f":
            return self.builder.add(self.builder.mul(*operands[:2]), operands[2])
        if op in _INSTRUCTIONS:
            return self.call(f"llvm.{_INSTRUCTIONS[op]}.{self.suffix(dtype)}", self.type_of(dtype), *operands)
        if op in APPROXIMATIONS and dtype == dtypes.FLOAT32:
            return self.formula(APPROXIMATIONS[op], operands)
        name, element = op + "f" * (dtype == dtypes.FLOAT32), element_type(dtype)
        return self.pack(
            [self.call(name, element, *(self.lane(v, i) for v in operands)) for i in range(self.lanes)]
        )

    def extreme(self, symbol: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        if dtype.kind != "f":
            return super().extreme(symbol, dtype, a, b)
        # A lane of all ones is a NaN, and an OR is cheaper than a second blend.
        builder, bits = self.builder, self.type_of(dtypes.bits_of(dtype))
        chosen = builder.bitcast(builder.select(self.compare(symbol, dtype, b, a), b, a), bits)
        if isinstance(b, ir.Constant) and not math.isnan(b.constant[0].constant):
            return builder.bitcast(chosen, a.type)
        return builder.bitcast(
            builder.or_(chosen, builder.sext(builder.fcmp_unordered("uno", b, b), bits)), a.type
        )

    def _word(self, value: int) -> ir.Value:
        return self.constant(value, _UINT32)

    def widen(self, bits: ir.Value, dtype: np.dtype) -> ir.Value:
        builder, single = self.builder, self.type_of(dtypes.FLOAT32)
        if dtype == dtypes.FLOAT16 and target.CONVERTS_FLOAT16:
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes)), single)
        top = builder.shl(builder.zext(bits, self.type_of(_UINT32)), self._word(16))
        if dtype == dtypes.BFLOAT16:
            return builder.bitcast(top, single)
        magnitude = builder.lshr(builder.and_(top, self._word(0x7FFF0000)), self._word(3))
        rebiased = builder.fmul(builder.bitcast(magnitude, single), self.constant(2.0**112, dtypes.FLOAT32))
        is_special = self.compare(">=", _UINT32, magnitude, self._word(0x0F800000))
        special = builder.or_(magnitude, self._word(0x7F800000))
        unsigned = builder.select(is_special, special, builder.bitcast(rebiased, top.type))
        return builder.bitcast(builder.or_(unsigned, builder.and_(top, self._word(1 << 31))), single)

    def narrow(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        builder, short = self.builder, self.type_of(_UINT16)
        if dtype == dtypes.FLOAT16 and target.CONVERTS_FLOAT16:
            return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), self.lanes)), short)
        raw, is_nan = (
            builder.bitcast(value, self.type_of(_UINT32)),
            builder.fcmp_unordered("uno", value, value),
        )
        if dtype == dtypes.BFLOAT16:
            return builder.trunc(builder.select(is_nan, self._word(0x7FC0), self._drop_bits(raw, 16)), short)
        magnitude = builder.and_(raw, self._word(0x7FFFFFFF))
        normal = self._drop_bits(builder.sub(magnitude, self._word(112 << 23)), 13)
        # Adding one half makes the hardware round to float16's smallest step.
        aligned = builder.fadd(builder.bitcast(magnitude, value.type), self.constant(0.5, dtypes.FLOAT32))
        subnormal = builder.sub(builder.bitcast(aligned, raw.type), self._word(0x3F000000))
        is_small = self.compare("<", _UINT32, magnitude, self._word(113 << 23))
        result = builder.select(is_small, subnormal, self.extreme("<", _UINT32, normal, self._word(0x7C00)))
        sign = builder.and_(builder.lshr(raw, self._word(16)), self._word(0x8000))
        return builder.trunc(builder.or_(builder.select(is_nan, self._word(0x7E00), result), sign), short)

    def _drop_bits(self, raw: ir.Value, count: int) -> ir.Value:
        """Shift right, rounding to even."""
        builder = self.builder
        odd = builder.and_(builder.lshr(raw, self._word(count)), self._word(1))
        rounded = builder.add(builder.add(raw, odd), self._word((1 << (count - 1)) - 1))
        return builder.lshr(rounded, self._word(count))

    def from_storage(self, stored: ir.Value, dtype: np.dtype) -> ir.Value:
        return self.widen(stored, dtype) if dtype in dtypes.HALVES else stored

    def to_storage(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        return self.narrow(value, dtype) if dtype in dtypes.HALVES else value

    def lane(self, vector: ir.Value, index: int) -> ir.Value:
        return self.builder.extract_element(vector, _LANE(index))

    def pack(self, elements: Sequence[ir.Value]) -> ir.Value:
        vector = ir.Constant(ir.VectorType(elements[0].type, len(elements)), None)
        for index, element in enumerate(elements):
            vector = self.builder.insert_element(vector, element, _LANE(index))
        return vector

    def shuffle(self, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_LANE, len(picks)), list(picks)))

    def splat(self, element: ir.Value) -> ir.Value:
        single = self.pack([element])
        return self.shuffle(single, single, [0] * self.lanes)

    def read(self, pointer: ir.Value, stride: int | ir.Value = 1) -> ir.Value:
        """Elements as stored, `stride` apart. Nothing past the last one is touched."""
        builder, lanes = self.builder, self.lanes
        if isinstance(stride, int) and (stride == 1 or lanes == 1):
            whole = ir.VectorType(pointer.type.pointee, lanes)
            return builder.load(builder.bitcast(pointer, whole.as_pointer()), align=1)
        if isinstance(stride, int) and stride == 0:
            return self.splat(builder.load(pointer, align=1))
        if isinstance(stride, int) and 2 <= stride <= min(4, lanes):
            result, picks = self.read(pointer), [min(i * stride, lanes - 1) for i in range(lanes)]
            for piece in range(1, stride):
                start = min(piece * lanes, (lanes - 1) * stride + 1 - lanes)
                places = [i * stride - start for i in range(lanes)]
                picks = [lanes + at if 0 <= at < lanes else kept for at, kept in zip(places, picks)]
                result = self.shuffle(result, self.read(self.step(pointer, 1, start)), picks)
                picks = list(range(lanes))
            return result
        return self.pack([builder.load(self.step(pointer, stride, i), align=1) for i in range(lanes)])

    def flags(self, mask: ir.Value) -> ir.Value:
        return self.builder.trunc(mask, ir.VectorType(ir.IntType(1), self.lanes))

    def read_where(self, pointer: ir.Value, mask: ir.Value) -> ir.Value:
        whole = ir.VectorType(pointer.type.pointee, self.lanes)
        name = f"llvm.masked.load.v{self.lanes}{whole.element.intrinsic_name}.p0"
        address = self.builder.bitcast(pointer, whole.as_pointer())
        return self.call(name, whole, address, _LANE(1), self.flags(mask), ir.Constant(whole, None))

    def gather(self, pointer: ir.Value, offsets: ir.Value, kind: ir.Type) -> ir.Value:
        """A value of this type from each pointer + offsets[i]."""
        builder = self.builder
        places = [builder.gep(pointer, [builder.load(self.step(offsets, 1, i))]) for i in range(self.lanes)]
        return self.pack([builder.load(builder.bitcast(at, kind.as_pointer()), align=1) for at in places])

    def write(self, pointer: ir.Value, stored: ir.Value, stride: int | ir.Value = 1) -> None:
        if isinstance(stride, int) and stride == 1:
            self.builder.store(stored, self.builder.bitcast(pointer, stored.type.as_pointer()), align=1)
        else:
            for index in range(self.lanes):
                self.builder.store(self.lane(stored, index), self.step(pointer, stride, index), align=1)

    def step(self, pointer: ir.Value, stride: int | ir.Value, count: int) -> ir.Value:
        word = ir.IntType(64)
        distance = word(stride * count) if isinstance(stride, int) else self.builder.mul(stride, word(count))
        return self.builder.gep(pointer, [distance])

    def transpose(self, rows: Sequence[ir.Value]) -> list[ir.Value]:
        """A square tile, by swapping ever smaller off-diagonal blocks."""
        rows, lanes = list(rows), self.lanes
        block = lanes // 2
        while block:
            low = [i + lanes - block if i & block else i for i in range(lanes)]
            high = [i + lanes if i & block else i + block for i in range(lanes)]
            for top in (i for i in range(lanes) if not i & block):
                pair = rows[top], rows[top + block]
                rows[top], rows[top + block] = self.shuffle(*pair, low), self.shuffle(*pair, high)
            block //= 2
        return rows
