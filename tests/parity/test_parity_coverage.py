"""The matrix covers what ONNX's schemas allow. A new ONNX release that adds to them fails here."""

import itertools

import onnx
import pytest

from tercet import parity
from tercet.parity.loops import LOOPS

each_operator = pytest.mark.parametrize("op_type", parity.OPERATORS)

POOLS = ("MaxPool", "AveragePool", "LpPool")
# Values that an attribute's description lists, and its schema does not.
CHOICES = {
    **{(op_type, "auto_pad"): {"SAME_UPPER", "SAME_LOWER", "VALID"} for op_type in POOLS},
    ("ScatterElements", "reduction"): {"add", "mul", "min", "max", "mean"},
    ("ScatterND", "reduction"): {"add", "mul", "min", "max", "mean"},
    ("TensorScatter", "mode"): {"linear", "circular"},
    ("RoiAlign", "mode"): {"max"},
    ("RoiAlign", "coordinate_transformation_mode"): {"output_half_pixel"},
    ("GridSample", "mode"): {"nearest", "linear", "cubic", "bilinear", "bicubic"},
}


def cases_of(op_type):
    return [case for case in parity.CASES if case.op_type == op_type]


def schemas_of(op_type):
    """A deprecated schema marks the opset that removed the operator. ONNX's checker refuses it."""
    schemas = onnx.defs.get_all_schemas_with_history()
    return [s for s in schemas if (s.domain, s.name) == ("", op_type) and not s.deprecated]


def type_name(dtype):
    element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"


def test_every_operator_with_loops_has_rows():
    assert set(parity.OPERATORS) == set(LOOPS)


def test_names_are_unique():
    assert len({case.name for case in parity.CASES}) == len(parity.CASES)


@each_operator
def test_every_version_is_covered(op_type):
    covered = {onnx.defs.get_schema(op_type, case.opset).since_version for case in cases_of(op_type)}
    assert covered == {schema.since_version for schema in schemas_of(op_type)}


@each_operator
def test_every_type_of_every_input_is_covered_in_both_layouts(op_type):
    allowed = {
        (position, name)
        for schema in schemas_of(op_type)
        for position, formal in enumerate(schema.inputs)
        for name in formal.types
    }
    covered = {
        (position, type_name(given.dtype))
        for case in cases_of(op_type)
        for position, given in enumerate(case.inputs)
        if case.has_layout and case.expected[0].size
    }
    assert covered == allowed


@each_operator
def test_every_attribute_is_covered(op_type):
    covered = {name for case in cases_of(op_type) for name in case.attributes}
    assert covered == {name for schema in schemas_of(op_type) for name in schema.attributes}


@pytest.mark.parametrize(("op_type", "attribute"), CHOICES)
def test_every_choice_is_covered(op_type, attribute):
    assert {case.attributes.get(attribute) for case in cases_of(op_type)} >= CHOICES[op_type, attribute]


@pytest.mark.parametrize("op_type", [name for name in parity.OPERATORS if "pool" in name.lower()])
def test_pools_cover_one_to_three_spatial_axes(op_type):
    assert {len(case.inputs[0].shape) for case in cases_of(op_type)} == {3, 4, 5}


def test_grid_sample_covers_every_mode_with_every_padding_at_both_ranks():
    covered = {
        (
            len(case.inputs[0].shape),
            case.attributes["mode"].removeprefix("bi"),
            case.attributes["padding_mode"],
        )
        for case in cases_of("GridSample")
    }
    wanted = itertools.product((4, 5), ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"))
    assert covered == set(wanted)


@each_operator
def test_empty_tensors_and_unaligned_views_are_covered(op_type):
    assert any(0 in given.shape for case in cases_of(op_type) for given in case.inputs)
    assert any(case.unaligned for case in cases_of(op_type))
