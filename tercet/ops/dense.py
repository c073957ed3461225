"""Convolution and matrix products. Bias and scaling are maps, which fusion turns into epilogues."""

from tercet import dtypes, primitives
from tercet.errors import require
from tercet.formula import Term
from tercet.ops.definition import Call, LayoutRole, operator
from tercet.ops.trace import Trace, broadcast_shape
from tercet.ops.window import refuses_high_rank, sliding_window
from tercet.tensor import Shape, Tensor, order_of


def kernel_of(call: Call, x: Tensor, w: Tensor) -> Shape:
    require(x.rank == w.rank >= 3, "the input and the weights must have the same rank, at least 3")
    kernel = w.shape[2:]
    require(min(kernel) > 0, "the kernel is empty")
    require(tuple(call.get("kernel_shape") or kernel) == kernel, "kernel_shape is not that of the weights")
    return kernel


def channel_bias(trace: Trace, bias: Tensor, y: Tensor) -> Tensor:
    require(bias.shape == y.shape[1:2], f"the bias must have shape [{y.shape[1]}]")
    return trace.reshape(bias, bias.shape + (1,) * (y.rank - 2))


@operator("Conv", needs=(primitives.Conv,), layout_role=LayoutRole.SENSITIVE, refuses=refuses_high_rank)
def conv(trace: Trace, call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, layout, kernel = call["group"], call.layout or "NCHW", kernel_of(call, x, w)
    require(groups >= 1 and w.shape[0] % groups == 0, f"{w.shape[0]} filters do not form {groups} groups")
    require(x.shape[1] == w.shape[1] * groups, f"the input must have {w.shape[1] * groups} channels")
    window, extents = sliding_window(call, x.shape[2:], kernel)
    order = order_of(layout, x.rank)
    y = Tensor.empty((x.shape[0], w.shape[0], *extents), x.dtype, order)
    if x.size:
        x = trace.dense(x, order)
        trace.emit(primitives.Conv(call.label, layout=layout, window=window, groups=groups, x=x, w=w, y=y))
    else:
        trace.fill(y)
    if bias is None:
        return y
    per_channel = channel_bias(trace, bias, y)
    return trace.map_into(Tensor.empty(y.shape, y.dtype, order), lambda a, b: a + b, y, per_channel)


def multiply(trace: Trace, a: Tensor, b: Tensor) -> Tensor:
    require(a.shape[-1] == b.shape[-2], f"the inner dimensions {a.shape[-1]} and {b.shape[-2]} differ")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    y = Tensor.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    if not a.shape[-1]:
        return trace.fill(y)
    a, b = a.broadcast_to(batch + a.shape[-2:]), b.broadcast_to(batch + b.shape[-2:])
    trace.emit(primitives.MatMul(trace.node, a=a, b=b, y=y))
    return y


@operator("MatMul", needs=(primitives.MatMul,))
def matmul(trace: Trace, call: Call, a: Tensor, b: Tensor) -> Tensor:
    require(a.rank and b.rank, "the inputs cannot be scalars")
    y = multiply(trace, a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b)
    y = y.select(y.rank - 2, 0) if a.rank == 1 else y
    return y.select(y.rank - 1, 0) if b.rank == 1 else y


@operator("Gemm", needs=(primitives.MatMul,), since=7)
def gemm(trace: Trace, call: Call, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    require(b.rank == 2, "B must be a matrix")
    require(a.rank == 2 or call.version >= 29, "A must be a matrix before opset 29")
    if call["transA"] and a.rank >= 2:
        a = a.permute((*range(a.rank - 2), a.rank - 1, a.rank - 2))
    y = matmul(trace, call, a, b.permute((1, 0)) if call["transB"] else b)
    alpha, beta = call["alpha"], call["beta"]
    is_whole = float(alpha).is_integer() and float(beta).is_integer()
    wide = dtypes.computed_as(y.dtype) if y.dtype in dtypes.FLOATS or is_whole else dtypes.FLOAT64

    def scaled(term: Term, factor: float) -> Term:
        return term.cast(wide) if factor == 1 else term.cast(wide) * factor

    if c is None or beta == 0:
        return y if alpha == 1 else trace.map(lambda p: scaled(p, alpha).cast(y.dtype), y)
    c = c.broadcast_to(y.shape)
    return trace.map(lambda p, q: (scaled(p, alpha) + scaled(q, beta)).cast(y.dtype), y, c)
