"""Where each node of the user's model runs, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tercet.graph.adapt import PLUMBING
from tercet.graph.layout import NodeLayout
from tercet.graph.nodes import is_plumbing, printable, source_of
from tercet.ops import definition_of
from tercet.provider import Region
from tercet.tensor import Layout


@dataclass(frozen=True)
class Placement:
    name: str
    op_type: str
    # None for a node that was folded away or only computes shapes.
    provider: str | None
    # None where the node has no layout, or its provider chooses by itself.
    layout: Layout | None
    reason: str
    # Its input is copied into `layout` first.
    converts_input: bool = False


def table(rows: Sequence[Sequence[object]]) -> str:
    """Left-aligned columns, with "-" for None."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Explanation(list[Placement]):
    """One row for each node, in the model's order, with a body's nodes after its own. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(row.name, row.op_type, row.provider, row.layout, row.reason) for row in self]
        return table([("name", "op_type", "provider", "layout", "reason"), *rows])


@dataclass(frozen=True)
class NodeRecord:
    """What was decided for one node of the simplified graph."""

    node: ir.Node
    region: Region
    refusals: list[str]
    layout: NodeLayout | None
    # What a lower precision has meant for it.
    precision: str | None = None

    @property
    def computes(self) -> bool:
        return self.node not in self.region.shape_nodes

    @property
    def reason(self) -> str:
        definition = definition_of(self.node)
        if definition.run and not definition.is_cold:
            return (
                "control flow, steered by the host"
                if definition.type_bodies
                else "a container, kept by the host"
            )
        reasons = [f"not on {refusal}" for refusal in self.refusals] or ["first provider"]
        if self.region.fallback:
            reasons.append(f"some inputs go to the CPU provider: {self.region.fallback}")
        if definition.is_cold and not self.region.provider.takes_cold:
            reasons.append("cold operator, run by NumPy")
        if self.layout and self.layout.converts_input:
            reasons.append(f"input converted to {self.layout.layout or 'another order of axes'}")
        if self.layout and self.layout.converts_output:
            reasons.append("output converted to row-major")
        return "; ".join(reasons)


def explain(
    nodes: Sequence[ir.Node], removed: dict[ir.Node, str], records: Sequence[NodeRecord]
) -> Explanation:
    """`nodes` are those of the model as it was loaded."""
    by_source: dict[ir.Node, list[NodeRecord]] = {}
    for record in records:
        if not is_plumbing(record.node):
            by_source.setdefault(source_of(record.node), []).append(record)
    return Explanation(
        _placement(node, by_source.get(node, []), removed.get(node, "no output depends on it"))
        for node in nodes
        if node.doc_string != PLUMBING
    )


def _placement(node: ir.Node, records: list[NodeRecord], why_removed: str) -> Placement:
    name, computing = node.name or "", [record for record in records if record.computes]
    if not computing:
        return Placement(name, node.op_type, None, None, "only computes shapes" if records else why_removed)
    # An expanded function is shown where its furthest fallback ran, so that none is hidden.
    chief = max(
        computing,
        key=lambda r: (len(r.refusals), definition_of(r.node).is_cold, r.region.provider.takes_layouts),
    )
    reason, layout = chief.reason, chief.layout or NodeLayout(None)
    reason = "; ".join([reason, *dict.fromkeys(r.precision for r in computing if r.precision)])
    if chief.node is not node:
        counts = Counter(record.region.provider.name for record in computing)
        reason += "; a function, with " + ", ".join(
            f"{count} nodes on {where}" for where, count in counts.items()
        )
    return Placement(
        name, node.op_type, chief.region.provider.name, layout.layout, reason, layout.converts_input
    )
