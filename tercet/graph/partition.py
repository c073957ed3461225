"""Gives each node to the first provider that takes it, and groups the nodes into regions."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tercet import registry
from tercet.errors import UnsupportedError
from tercet.graph.nodes import bodies_of, inputs_of, label_of
from tercet.ops import definition_of
from tercet.plan.lowering import LoweringProvider
from tercet.provider import Provider, Region


@dataclass
class Partition:
    # In execution order.
    regions: list[Region]
    # Why each provider ahead of the chosen one said no.
    refusals: dict[ir.Node, list[str]]


def partition(graph: ir.Graph, providers: Sequence[Provider], host: Provider) -> Partition:
    shape_nodes = _shape_nodes(graph)
    refusals: dict[ir.Node, list[str]] = {node: [] for node in graph}
    chosen = {
        node: _choose(node, providers, host, refusals[node]) for node in graph if node not in shape_nodes
    }
    if stranded := [node for node, provider in chosen.items() if provider is None]:
        lines = [f"  {label_of(node)}: {'; '.join(refusals[node])}" for node in stranded]
        raise UnsupportedError("\n".join(["strict is set, and no listed provider can run:", *lines]))
    for body in (body for node in graph for body in bodies_of(node)):
        body.meta["is_body"] = True
    regions = _group(list(graph), chosen, shape_nodes, providers)
    # A model that one provider runs whole has no boundary. A body has one on every iteration.
    if graph.meta.get("is_body") or len(set(chosen.values())) > 1:
        moved = [_pass_on(region, chosen, refusals, providers, host) for region in regions]
        regions = _group(list(graph), chosen, shape_nodes, providers) if any(moved) else regions
    _connect(graph, regions, shape_nodes)
    return Partition(regions, refusals)


def _pass_on(
    region: Region,
    chosen: dict[ir.Node, Provider | None],
    refusals: dict[ir.Node, list[str]],
    providers: Sequence[Provider],
    host: Provider,
) -> bool:
    """Gives a region that its provider declines to the later ones, if they can take all of it."""
    if (reason := region.provider.declines(region)) is None:
        return False
    later = providers[providers.index(region.provider) + 1 :]
    reasons = {node: [f"{region.provider.name}: {reason}"] for node in region.nodes if node in chosen}
    heirs = {node: _choose(node, later, host, reasons[node]) for node in reasons}
    if None in heirs.values():
        return False
    chosen.update(heirs)
    for node in heirs:
        refusals[node] += reasons[node]
    return True


def _choose(
    node: ir.Node, providers: Sequence[Provider], host: Provider, refusals: list[str]
) -> Provider | None:
    definition = definition_of(node)
    if definition.run and not definition.is_cold:
        # Steering and containers compute nothing, so they are no fallback.
        return host
    for provider in providers:
        if definition.run and provider.name == host.name:
            return host
        is_out_of_reach = definition.run and not provider.takes_cold
        reason = "only the CPU has it" if is_out_of_reach else provider.supports(node)
        if reason is None:
            return provider
        refusals.append(f"{provider.name}: {reason}")
    return None


def _deciding_inputs(node: ir.Node, is_shape_node: bool = False) -> list[ir.Value]:
    """The inputs whose values, and not only their shapes, must be known to bind this node."""
    definition = definition_of(node)
    if is_shape_node:
        return [] if definition.reads_only_shape else inputs_of(node)
    return [v for i, v in enumerate(node.inputs) if v is not None and i in definition.deciding_inputs]


def _shape_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that compute, from shapes and constants alone, something that binding needs."""
    known: set[ir.Node] = set()
    for node in graph:
        from_known = all(v.const_value is not None or v.producer() in known for v in inputs_of(node))
        if definition_of(node).reads_only_shape or (from_known and definition_of(node).lower):
            known.add(node)
    needed = {node for node in known if definition_of(node).reads_only_shape}
    for node in reversed(graph):
        producers = (value.producer() for value in _deciding_inputs(node, node in needed))
        needed.update(producer for producer in producers if producer in known)
    return needed


def _group(
    nodes: list[ir.Node],
    chosen: dict[ir.Node, Provider | None],
    shape_nodes: set[ir.Node],
    providers: Sequence[Provider],
) -> list[Region]:
    """Stay with one provider while any of its nodes is ready, which keeps regions few and acyclic."""
    position = {node: index for index, node in enumerate(nodes)}
    waiting = Counter(successor for node in nodes for successor in node.successors())
    ready = [position[node] for node in nodes if not waiting[node]]
    regions: list[Region] = []
    while ready:
        provider = next((chosen[nodes[i]] for i in ready if nodes[i] in chosen), None)
        if provider is None:
            # Only shape nodes are ready. They run on the host anyway, so they join whoever comes next.
            upcoming = (chosen[node] for node in nodes[ready[0] :] if node in chosen and waiting[node])
            candidates = filter(None, (next(upcoming, None), *providers, registry.host_provider()))
            provider = next(p for p in candidates if _takes_shapes(p, nodes[ready[0]]))
        region = Region(provider)
        computed: set[ir.Node] = set()
        deferred = []
        while ready:
            node = nodes[heapq.heappop(ready)]
            fits = _takes_shapes(region.provider, node) if node in shape_nodes else chosen[node] is provider
            if provider.takes_cold and region.nodes:
                # Only running a cold operator tells the shape of its result, so it is a region of its own.
                fits = fits and not any(definition_of(each).is_cold for each in (node, region.nodes[0]))
            # A plan ends where a shape depends on data that the same plan computes.
            if not fits or any(value.producer() in computed for value in _deciding_inputs(node)):
                deferred.append(position[node])
                continue
            region.nodes.append(node)
            (region.shape_nodes if node in shape_nodes else computed).add(node)
            for successor in node.successors():
                waiting[successor] -= 1
                if not waiting[successor]:
                    heapq.heappush(ready, position[successor])
        ready = sorted(deferred)
        regions.append(region)
    return regions


def _takes_shapes(provider: Provider, node: ir.Node) -> bool:
    return isinstance(provider, LoweringProvider) or provider.supports(node) is None


def _connect(graph: ir.Graph, regions: list[Region], shape_nodes: set[ir.Node]) -> None:
    region_of = {node: region for region in regions for node in region.nodes}
    for region in regions:
        read = dict.fromkeys(value for node in region.nodes for value in inputs_of(node))
        region.inputs = [
            v
            for v in read
            if v.const_value is None and region_of.get(v.producer()) is not region  # type: ignore[arg-type]
        ]
        deciding = {value for node in region.nodes for value in _deciding_inputs(node, node in shape_nodes)}
        region.deciding_inputs = deciding.intersection(region.inputs)
    for region in regions:
        for value in (value for node in region.nodes for value in node.outputs):
            readers = {region_of[node] for node in value.consumers()} - {region}
            if readers or value.is_graph_output():
                region.outputs.append(value)
    # In the graph's own order, a region that is the whole graph needs no reshuffling on each call.
    for region in regions:
        for values, declared in ((region.inputs, graph.inputs), (region.outputs, graph.outputs)):
            position = {value: index for index, value in enumerate(declared)}
            values.sort(key=lambda value: position.get(value, len(declared)))
