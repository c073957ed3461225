"""What each operator means: validation, shapes and geometry, then a lowering to primitives."""

from tercet.ops import dense, elementwise, movement, pooling, sampling, scatter, shapes  # noqa: F401
from tercet.ops.definition import DEFINITIONS, Call, LayoutRole, definition_of, refusal_of
from tercet.ops.trace import Trace

__all__ = ["DEFINITIONS", "Call", "LayoutRole", "Trace", "definition_of", "refusal_of"]
