"""Operators that only change how a tensor is viewed, or that read its shape. None of them moves data."""

import math

import numpy as np

from tercet.dtypes import INT64
from tercet.errors import require
from tercet.ops.definition import Call, LayoutRole, axes_of, axis_of, integers, operator
from tercet.ops.trace import Trace, broadcast_shape
from tercet.tensor import Tensor


@operator("Identity", layout_role=LayoutRole.FOLLOWS)
def identity(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return x


@operator("Shape", reads_only_shape=True)
def shape_of(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return Tensor.constant(np.array(x.shape[call.get("start", 0) : call.get("end")], INT64))


@operator("Size", reads_only_shape=True)
def size_of(trace: Trace, call: Call, x: Tensor) -> Tensor:
    return Tensor.constant(np.array(x.size, INT64))


@operator("Transpose", layout_role=LayoutRole.TRANSPOSES)
def transpose(trace: Trace, call: Call, x: Tensor) -> Tensor:
    axes = list(call.get("perm", reversed(range(x.rank))))
    require(sorted(axes) == list(range(x.rank)), f"perm {axes} is not a permutation of the input's axes")
    return x.permute(axes)


@operator("Reshape", since=5, layout_role=LayoutRole.RESHAPES, deciding_inputs=(1,))
def reshape(trace: Trace, call: Call, x: Tensor, target: Tensor) -> Tensor:
    shape = integers(target)
    cause = f"the input cannot be reshaped to {shape}"
    if not call.get("allowzero"):
        require(0 not in shape[x.rank :], cause)
        shape = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(shape)]
    require(shape.count(-1) <= 1 and min(shape, default=0) >= -1, cause)
    if -1 in shape:
        require(0 not in shape, cause)
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    require(math.prod(shape) == x.size, cause)
    return trace.reshape(x, shape) if x.size else Tensor.empty(shape, x.dtype)


@operator("Flatten", layout_role=LayoutRole.RESHAPES)
def flatten(trace: Trace, call: Call, x: Tensor) -> Tensor:
    axis = x.rank if call["axis"] == x.rank else axis_of(call["axis"], x.rank)
    return trace.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", layout_role=LayoutRole.RESHAPES, deciding_inputs=(1,))
def squeeze(trace: Trace, call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    given = integers(axes) if axes else call.get("axes")
    dropped = axes_of(given, x.rank) if given else [axis for axis in range(x.rank) if x.shape[axis] == 1]
    require(all(x.shape[axis] == 1 for axis in dropped), f"the axes {dropped} must have size 1")
    return x.permute([axis for axis in range(x.rank) if axis not in dropped])


@operator("Unsqueeze", layout_role=LayoutRole.RESHAPES, deciding_inputs=(1,))
def unsqueeze(trace: Trace, call: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    given = integers(axes) if axes else call["axes"]
    for axis in sorted(axes_of(given, x.rank + len(given))):
        x = x.unsqueeze(axis)
    return x


@operator("Expand", layout_role=LayoutRole.GROWS, deciding_inputs=(1,))
def expand(trace: Trace, call: Call, x: Tensor, target: Tensor) -> Tensor:
    shape = broadcast_shape(x.shape, tuple(integers(target)))
    return x.broadcast_to(Tensor.empty(shape, x.dtype).shape)


@operator("ConstantOfShape", deciding_inputs=(0,))
def constant_of_shape(trace: Trace, call: Call, target: Tensor) -> Tensor:
    value = call.get("value", np.zeros(1, np.float32))
    require(value.size == 1, "value must have one element")
    return Tensor.constant(value.reshape(())).broadcast_to(Tensor.empty(integers(target), value.dtype).shape)


@operator("Slice", layout_role=LayoutRole.FOLLOWS, deciding_inputs=(1, 2, 3, 4))
def slice_(trace: Trace, call: Call, x: Tensor, *bounds: Tensor | None) -> Tensor:
    given = {name: integers(t) for name, t in zip(("starts", "ends", "axes", "steps"), bounds) if t}
    given = given or call.attributes
    starts, ends = given["starts"], given["ends"]
    axes, steps = given.get("axes", range(len(starts))), given.get("steps", [1] * len(starts))
    require(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    require(0 not in steps, "a step is 0")
    for axis, start, end, step in zip(axes_of(axes, x.rank), starts, ends, steps):
        # Unlike Python, ONNX moves a start that is before the first element onto it.
        chosen = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.slice(axis, chosen.start, len(chosen), step)
    return x


@operator("Split", since=2, layout_role=LayoutRole.FOLLOWS, deciding_inputs=(1,))
def split(trace: Trace, call: Call, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis, parts = axis_of(call["axis"], x.rank), len(call.output_types)
    extent = x.shape[axis]
    require(call.get("num_outputs", parts) == parts, f"num_outputs must be {parts}, the number of outputs")
    counts = (integers(sizes) if sizes else None) or call.get("split")
    if not counts:
        require(
            call.version >= 18 or extent % parts == 0, f"{extent} does not split into {parts} equal parts"
        )
        each = -(-extent // parts)
        counts = [max(0, min(each, extent - part * each)) for part in range(parts)]
    is_valid = len(counts) == parts and min(counts) >= 0 and sum(counts) == extent
    require(is_valid, f"the sizes {list(counts)} do not split {extent} into {parts} outputs")
    return [x.slice(axis, sum(counts[:part]), count) for part, count in enumerate(counts)]
