"""What the CUDA provider fuses, beyond the maps and rows of the core."""

import onnx_ir as ir

from gpu_ep.schedules import attention, conv, matmul, pool, scatter
from gpu_ep.schedules.context import Context
from tercet.graph.nodes import attributes_of
from tercet.plan.attention import fuse_attention
from tercet.plan.bind import Program
from tercet.plan.fuse import fuse
from tercet.plan.fuse_neighbours import fuse_neighbours
from tercet.plan.projections import merge_projections
from tercet.plan.scalars import fold_scalars
from tercet.primitives import Conv, MatMul, Pool, Primitive, Scatter


def can_fuse(primitive: Primitive, context: Context) -> bool:
    if isinstance(primitive, Conv):
        return conv.can_fuse(primitive, context)
    if isinstance(primitive, MatMul):
        return matmul.can_fuse(primitive)
    if isinstance(primitive, Pool):
        return pool.can_fuse(primitive)
    return isinstance(primitive, Scatter) and scatter.can_fuse(primitive)


def first(program: Program, context: Context) -> Program:
    """Attention is found before its softmax can be fused into anything else."""
    program = fuse_attention(fold_scalars(program), attention.can_fuse, attention.suits_library)
    # An activation that is spelt as several nodes reads the product only once they are one map. So this pass
    # merges those, and the core's, which follows, makes an epilogue of them.
    return fuse(program, lambda product: can_fuse(product, context))


def last(program: Program, context: Context) -> Program:
    return fuse_neighbours(merge_projections(program), lambda primitive: can_fuse(primitive, context))


def makes_tokens(node: ir.Node) -> bool:
    """Whether a convolution's pixels are flattened and transposed into a sequence, as a ViT's patches are.

    With channels last that moves nothing, and every later layer finds its rows adjacent.
    """

    def readers(each: ir.Node, *op_types: str) -> list[ir.Node]:
        return [use.node for use in each.outputs[0].uses() if use.node.op_type in op_types and use.idx == 0]

    transposes = [last for reshape in readers(node, "Reshape") for last in readers(reshape, "Transpose")]
    return node.op_type == "Conv" and any(
        list(attributes_of(t).get("perm", ())) == [0, 2, 1] for t in transposes
    )
