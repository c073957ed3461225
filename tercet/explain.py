"""Where each node of the user's model runs, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tercet.graph.layout import NodeLayout
from tercet.graph.nodes import origin_of, printable
from tercet.graph.partition import Partition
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
    """One row for each node, in the model's order. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(row.name, row.op_type, row.provider, row.layout, row.reason) for row in self]
        return table([("name", "op_type", "provider", "layout", "reason"), *rows])


def explain(
    nodes: Sequence[ir.Node],
    removed: dict[int, str],
    partition: Partition,
    layouts: dict[ir.Node, NodeLayout],
) -> Explanation:
    """`nodes` are those of the model as it was loaded."""
    region_of = {node: region for region in partition.regions for node in region.nodes}
    rows = Explanation()
    for node in sorted(nodes, key=origin_of):
        name, region = node.name or "", region_of.get(node)
        if region is None or node in region.shape_nodes:
            reason = removed.get(origin_of(node), "only computes shapes")
            rows.append(Placement(name, node.op_type, None, None, reason))
            continue
        assigned = layouts.get(node, NodeLayout(None))
        reason = "; ".join(f"not on {refusal}" for refusal in partition.refusals[node]) or "first provider"
        if assigned.converts_input:
            reason += f"; input converted to {assigned.layout}"
        provider = region.provider.name
        rows.append(Placement(name, node.op_type, provider, assigned.layout, reason, assigned.converts_input))
    return rows
