"""What each operator means: validation, shapes and geometry, then a lowering to primitives.

Every module in this package is imported, and registers its operators.
"""

import importlib
import pkgutil

from tercet.ops.definition import DEFINITIONS, Call, LayoutRole, choose_definition, definition_of, refusal_of
from tercet.ops.trace import Trace

__all__ = ["DEFINITIONS", "Call", "LayoutRole", "Trace", "choose_definition", "definition_of", "refusal_of"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
