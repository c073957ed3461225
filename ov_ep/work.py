"""A rough count of a region's arithmetic, from what the model says of its shapes."""

import math

import onnx_ir as ir

from ov_ep import capability
from ov_ep.geometry import Site, from_shapes, operands_of
from tercet.provider import Region

# Crossing to OpenVINO and back takes some 20 µs, in which the CPU provider does about this many operations.
MIN_WORK = 1 << 20
# An element that is read and written costs about as much as this many multiply-adds of a product.
_WORK_PER_ELEMENT = 8
_UNKNOWN_EXTENT, _UNKNOWN_RANK = 32, (None, None)
_FREE = frozenset(f"{capability.VIEWS} Slice Split".split())


def _extents(site: Site, value: ir.Value | None) -> list[int]:
    shape = site.shape_of(value)
    return [_UNKNOWN_EXTENT if e is None else e for e in (_UNKNOWN_RANK if shape is None else shape)]


def _work(site: Site) -> float:
    node = site.node
    if node.op_type in _FREE or from_shapes(node):
        return 0
    if node.op_type == capability.NMS:
        # The CPU provider takes a step of Python for each box that it keeps.
        return math.inf
    result = math.prod(_extents(site, node.outputs[0]))
    if node.op_type in f"{capability.PRODUCTS} {capability.RECURRENT}".split():
        data, weights = (_extents(site, site.input(position)) for position in (0, 1))
        if node.op_type == "Conv":
            is_ranked = site.shape_of(node.outputs[0]) is not None
            result = result if is_ranked else weights[0] * _UNKNOWN_EXTENT ** len(weights[2:])
            return result * math.prod(weights[1:])
        return max(math.prod(data[:-1]) * math.prod(weights[-2:]), result * math.prod(data[-1:]))
    read = [] if node.op_type in capability.GATHERS.split() else operands_of(node)
    return _WORK_PER_ELEMENT * max(result, 0, *(math.prod(_extents(site, value)) for value in read))


def pays_for_its_boundary(region: Region) -> bool:
    return sum(_work(Site(node)) for node in region.nodes) >= MIN_WORK
