"""Schemas for operators that ONNX does not define: other vendors', and the core's own."""

from typing import Any

import onnx
from onnx.defs import OpSchema

from tercet.graph.nodes import EXTRA_SCHEMAS

_OPTIONS = {"?": OpSchema.FormalParameterOption.Optional, "*": OpSchema.FormalParameterOption.Variadic}


def declare(name: str, inputs: str, outputs: str, types: dict[str, str], **attributes: Any) -> str:
    """Declares "domain.Name" and returns that name.

    `inputs` and `outputs` read "x:T bias?:T rest*:T". `types` lists each type variable's element types, as in
    "float float16". An attribute is given as its default, or as an OpSchema.AttrType if it has none. An output
    has the type of its variable; if no input fixes that, the first type listed.
    """
    domain, _, op_type = name.rpartition(".")

    def parameters(text: str) -> list[OpSchema.FormalParameter]:
        pairs = (item.split(":") for item in text.split())
        single = OpSchema.FormalParameterOption.Single
        return [
            OpSchema.FormalParameter(label.rstrip("?*"), kind, param_option=_OPTIONS.get(label[-1], single))
            for label, kind in pairs
        ]

    EXTRA_SCHEMAS[domain, op_type] = OpSchema(
        op_type,
        domain,
        1,
        inputs=parameters(inputs),
        outputs=parameters(outputs),
        type_constraints=[
            (key, [f"tensor({t})" for t in listed.split()], "") for key, listed in types.items()
        ],
        attributes=[
            OpSchema.Attribute(key, value, required=False)
            if isinstance(value, OpSchema.AttrType)
            else OpSchema.Attribute(key, onnx.helper.make_attribute(key, value))
            for key, value in attributes.items()
        ],
    )
    return name
