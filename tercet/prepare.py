"""Takes a loaded model along its path: simplify, partition, assign layouts, compile."""

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from tercet.execute import Executor
from tercet.explain import Explanation, NodeRecord, explain
from tercet.graph.layout import assign_layouts
from tercet.graph.narrowing import narrow
from tercet.graph.partition import partition
from tercet.graph.simplify import simplify
from tercet.host import HostProvider
from tercet.options import SessionOptions
from tercet.provider import Provider


def prepare(
    model: ir.Model, providers: Sequence[Provider], options: SessionOptions
) -> tuple[Executor, Callable[[], Explanation]]:
    """The executor takes the graph's inputs that are not constants."""
    nodes = list(model.graph.all_nodes())
    removed = simplify(model)
    records: list[NodeRecord] = []

    def prepare_graph(graph: ir.Graph, passed_on: Collection[int] = ()) -> Executor:
        parts = partition(graph, providers, host)
        notes: dict[ir.Node, str] = {}
        for provider in providers:
            if provider.narrow_type is not None:
                notes |= narrow(graph, parts.regions, provider)
        for region in parts.regions:
            layouts = assign_layouts(region) if region.provider.takes_layouts else {}
            records.extend(
                NodeRecord(node, region, parts.refusals.get(node, []), layouts.get(node), notes.get(node))
                for node in region.nodes
            )
        return Executor(graph, parts.regions, graph is not model.graph, passed_on)

    host = HostProvider(options, prepare_graph)
    executor = prepare_graph(model.graph)
    executor.memories = [provider.memory for provider in providers if provider.memory]
    # The two refer to each other, and would keep a dropped session's device memory until the next collection.
    del host.prepare
    return executor, lambda: explain(nodes, removed, records)
