"""What the CUDA provider fuses."""

from tercet.primitives import Primitive


def can_fuse(primitive: Primitive) -> bool:
    return False
