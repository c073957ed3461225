"""The layout-parity matrix: pooling, scatter and sampling on each provider, in NCHW and in NHWC."""

from tercet.parity.case import Case
from tercet.parity.cases import CASES, OPERATORS
from tercet.parity.report import Cell, Report
from tercet.parity.runner import check, run

__all__ = ["CASES", "OPERATORS", "Case", "Cell", "Report", "check", "run"]
