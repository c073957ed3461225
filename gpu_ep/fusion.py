"""What the CUDA provider fuses, beyond the maps and rows of the core."""

from gpu_ep.schedules import attention, conv, matmul, pool
from gpu_ep.schedules.context import Context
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
    return isinstance(primitive, Scatter)


def first(program: Program, context: Context) -> Program:
    """Attention is found before its softmax can be fused into anything else."""
    program = fuse_attention(fold_scalars(program), attention.can_fuse, attention.suits_library)
    # An activation that is spelt as several nodes reads the product only once they are one map. So this pass
    # merges those, and the core's, which follows, makes an epilogue of them.
    return fuse(program, lambda product: can_fuse(product, context))


def last(program: Program, context: Context) -> Program:
    return fuse_neighbours(merge_projections(program), lambda primitive: can_fuse(primitive, context))
