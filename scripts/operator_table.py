"""Writes docs/operators.md. Run it after changing an operator or a provider's support: it takes no arguments.

Each cell is a provider's own answer about a probe: a node of the operator's newest version with default
attributes, made once for each element type. Nothing is compiled.
"""

import os
import re
from pathlib import Path
from typing import Any

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from ov_ep import capability, runtime
from ov_ep.geometry import Site
from tercet import registry
from tercet.graph.functions import has_body
from tercet.graph.load import NEWEST_OPSET
from tercet.graph.nodes import EXTRA_SCHEMAS
from tercet.ops import LayoutRole, choose_definition, definition_of, refusal_of
from tercet.ops.definition import name_of
from tercet.options import SessionOptions

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
OPENVINO = capability.Capability(runtime.OLDEST_RELEASE, ["CPU"])

# Each name stands for the types that match its pattern.
TYPE_NAMES = {
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT",
    "f64": "DOUBLE",
    **{
        f"{sign}{bits}": f"{word}{bits}"
        for sign, word in (("i", "INT"), ("u", "UINT"))
        for bits in (8, 16, 32, 64)
    },
    "bool": "BOOL",
    "string": "STRING",
    "complex": r"COMPLEX\d+",
    "f8": r"FLOAT8\w+",
    "sub-byte": r"U?INT[24]|FLOAT[46]\w+",
}
SHORTHANDS = {"f16 bf16 f32 f64": "floats", "i8 i16 i32 i64 u8 u16 u32 u64": "ints"}
LAYOUTS = {
    LayoutRole.NONE: "",
    LayoutRole.FOLLOWS: "follows",
    LayoutRole.GROWS: "follows",
    LayoutRole.REDUCES: "follows",
    LayoutRole.GATHERS: "follows",
    LayoutRole.SORTS: "",
    LayoutRole.RESHAPES: "view",
    LayoutRole.SENSITIVE: "NCHW, NHWC",
    LayoutRole.ANY_STRIDES: "any",
    LayoutRole.TRANSPOSES: "view",
}

INTRODUCTION = f"""\
# Operators

`python scripts/operator_table.py` writes this page from the code. Operators of ONNX's own domain run from
opset 7 to {NEWEST_OPSET}. A row describes the newest version with default attributes; `session.explain()`
gives the answer for a particular node, and the reason.

- **CPU** lists the types of the operator's main input. `floats` is f16, bf16, f32 and f64. `ints` is 8 to 64
  bits, signed and unsigned. `f8` and `sub-byte` are those of each family that ONNX allows there.
- **CUDA** and **OpenVINO** list their types too: `same` is the CPU's, and `-` is none. What a provider does
  not take falls back to the next. With †, OpenVINO takes [only some](openvino.md) attributes, ranks or inputs.
- **Layout** holds for the CPU and CUDA. `NCHW, NHWC`: a schedule for each. `any`: one kernel for any strides.
  `follows`: the result lies as the input does. `view`: only strides change, unless a Reshape merges axes that
  lie apart. Blank: the result is row-major, but TopK puts its axis innermost.
"""
SECTIONS = {
    "Kernels": "Lowered to the primitives that the CPU and CUDA providers share.",
    "Functions": "Expanded into other operators at load. Each of those goes to the first provider that takes it.",
    "Control flow and containers": "Steered by the host. The nodes of a body go to the providers like any others.",
    "Cold operators": "Run by NumPy or `onnx.reference`, and marked in `explain()`. ImageDecoder needs Pillow.",
    "Not supported": "A model with one of these fails at load.",
}


def schemas() -> list[OpSchema]:
    """The newest version of each operator that is not deprecated, without the core's private ones."""
    every = [*onnx.defs.get_all_schemas_with_history(), *EXTRA_SCHEMAS.values()]
    usable = [
        s for s in every if not s.deprecated and s.since_version <= NEWEST_OPSET and s.domain != "tercet"
    ]
    newest = {(s.domain, s.name): s for s in sorted(usable, key=lambda s: s.since_version)}
    return [newest[key] for key in sorted(newest)]


def element_types(formal: Any) -> list[ir.DataType]:
    names = {re.findall(r"tensor\((\w+)\)", text)[-1].upper() for text in formal.types}
    return [dtype for dtype in ir.DataType if dtype.name in names]


def main_parameter(schema: OpSchema) -> Any:
    """The first input, unless it is only a condition or a shape."""
    first = (schema.inputs or schema.outputs)[0]
    return schema.outputs[0] if element_types(first) in ([ir.DataType.BOOL], [ir.DataType.INT64]) else first


def probe(schema: OpSchema, dtype: ir.DataType) -> ir.Node:
    def value(formal: Any) -> ir.Value:
        allowed = element_types(formal)
        usual = next((t for t in (ir.DataType.FLOAT, ir.DataType.INT64) if t in allowed), allowed[0])
        is_main = formal.type_str == main_parameter(schema).type_str
        return ir.Value(type=ir.TensorType(dtype if is_main else usual))

    optional = OpSchema.FormalParameterOption.Optional
    inputs = [None if formal.option == optional else value(formal) for formal in schema.inputs]
    outputs = [value(schema.outputs[0]), *(value(f) for f in schema.outputs[1:] if f.option != optional)]
    node = ir.Node(schema.domain, schema.name, inputs, outputs=outputs, version=schema.since_version)
    ir.Graph([v for v in inputs if v], outputs, nodes=[node])
    return node


def section_of(node: ir.Node) -> str | None:
    """None for a type that a supported operator refuses."""
    if node.op_type == "Constant":
        return "Control flow and containers"
    if refusal_of(node):
        return "Functions" if has_body(node) else "Not supported"
    if choose_definition(node):
        return "Functions" if has_body(node) else None
    definition = definition_of(node)
    if definition.lower:
        return "Kernels"
    return "Cold operators" if definition.is_cold else "Control flow and containers"


def spelt(types: set[ir.DataType]) -> str:
    text = " ".join(
        name for name, pattern in TYPE_NAMES.items() if any(re.fullmatch(pattern, t.name) for t in types)
    )
    for long, short in SHORTHANDS.items():
        text = text.replace(long, short)
    return text or "-"


def relative(types: set[ir.DataType], on_cpu: set[ir.DataType]) -> str:
    by_difference = "same" if types == on_cpu else f"same but {spelt(on_cpu - types)}"
    return by_difference if len(types) > len(on_cpu - types) else spelt(types)


def openvino_cell(probes: dict[ir.DataType, ir.Node]) -> str:
    """A need that no probe meets is about something other than types, and only earns a mark."""
    name = name_of(next(iter(probes.values())))
    if not OPENVINO.claims(name):
        return "-"
    types, is_conditional = set(probes), False
    for need in OPENVINO.needs(name):
        meeting = {dtype for dtype, node in probes.items() if need.holds(Site(node))}
        types &= meeting or types
        is_conditional |= need.operators != capability.ANY and len(meeting) in (0, len(probes))
    return spelt(types) + " †" * is_conditional


def cells(section: str, probes: dict[ir.DataType, ir.Node], cuda: Any) -> tuple[str, ...]:
    if section != "Kernels":
        return () if section in ("Not supported", "Control flow and containers") else (spelt(set(probes)),)
    on_cuda = {dtype for dtype, node in probes.items() if cuda.supports(node) is None}
    layout = LAYOUTS[definition_of(next(iter(probes.values()))).layout_role]
    return spelt(set(probes)), relative(on_cuda, set(probes)), openvino_cell(probes), layout


def page() -> str:
    cuda = registry.create(registry.CUDA, {"emulate": True}, SessionOptions())
    rows: dict[str, dict[tuple[str, ...], list[str]]] = {section: {} for section in SECTIONS}
    for schema in schemas():
        by_section: dict[str | None, dict[ir.DataType, ir.Node]] = {}
        for dtype in element_types(main_parameter(schema)):
            node = probe(schema, dtype)
            by_section.setdefault(section_of(node), {})[dtype] = node
        for section, probes in by_section.items():
            if section:
                rows[section].setdefault(cells(section, probes, cuda), []).append(name_of(node))
    return "\n".join(
        [INTRODUCTION, *(written(section, rows[section]) for section in SECTIONS if rows[section])]
    )


def written(section: str, rows: dict[tuple[str, ...], list[str]]) -> str:
    lines = [f"## {section}", "", SECTIONS[section], ""]
    if () in rows:
        return "\n".join([*lines, ", ".join(rows[()]), ""])
    providers = ("CPU", "CUDA", "OpenVINO", "Layout")
    header = ("Operators", *(("Types",) if section == "Functions" else providers[: len(next(iter(rows)))]))
    table = [header, ["---"] * len(header), *((", ".join(names), *row) for row, names in rows.items())]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in table), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
