"""The rows of the matrix.

Each kernel structure takes a moment to compile, so the tables cover every value and the pairs that matter,
and not the full cross product.
"""

from tercet.parity.cases import pooling, sampling, scatter

_ROWS = [*pooling.ROWS, *scatter.ROWS, *sampling.ROWS]

OPERATORS = tuple(dict.fromkeys(case.op_type for case in _ROWS))
CASES = tuple(sorted(_ROWS, key=lambda case: OPERATORS.index(case.op_type)))
