"""Every operator of ONNX is there, and docs/operators.md says so."""

import onnx
import onnx_ir as ir
import operator_table
import pytest

from tercet.graph.functions import has_body
from tercet.graph.load import NEWEST_OPSET
from tercet.graph.nodes import schema_of
from tercet.ops import refusal_of
from tercet.ops.definition import EXPANSIONS, name_of


def gaps(node):
    """Why the node cannot run. A body that depends on a node's types and attributes is left to the node cases."""
    reason, schema = refusal_of(node), schema_of(node)
    if reason is None or name_of(node) in EXPANSIONS:
        return set()
    if not has_body(node):
        return {reason}
    if not (versions := schema.function_opset_versions):
        return set()
    version = max((v for v in versions if v <= node.version), default=min(versions))
    body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    function = ir.serde.deserialize_function(body)
    for inner in function.all_nodes():
        inner.version = function.opset_imports[inner.domain]
    return {f"in {node.op_type}: {gap}" for inner in function.all_nodes() for gap in gaps(inner)}


@pytest.mark.parametrize(
    ("domain", "opsets"), [("", range(7, NEWEST_OPSET + 1)), ("ai.onnx.ml", range(1, 6))]
)
def test_every_operator_has_a_definition_or_a_body_at_every_opset(domain, opsets):
    names = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == domain}
    nodes = [ir.Node(domain, name, [], version=opset) for name in names for opset in opsets]
    current = [node for node in nodes if schema_of(node) and not schema_of(node).deprecated]
    assert {node.op_type for node in current} == names
    assert sorted({gap for node in current for gap in gaps(node)}) == []


def test_the_operators_page_is_up_to_date():
    written = operator_table.PAGE.read_text(encoding="utf-8")
    assert written == operator_table.page(), "run python scripts/operator_table.py"
