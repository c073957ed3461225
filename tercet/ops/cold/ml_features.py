"""The operators of ai.onnx.ml that prepare features and label results."""

import numpy as np

from tercet.dtypes import STRING
from tercet.errors import require
from tercet.ops.cold.adapter import ML, cold, once_per_node
from tercet.ops.cold.ml_scores import as_rows, class_labels
from tercet.ops.cold.text import converted
from tercet.ops.definition import Call


@cold(f"{ML}.ArrayFeatureExtractor")
def array_feature_extractor(call: Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    require(x.ndim >= 1, "the input needs an axis")
    require(((indices >= 0) & (indices < x.shape[-1])).all(), "an index is out of range")
    return np.atleast_2d(x).take(indices.reshape(-1), -1)


@cold(f"{ML}.Binarizer")
def binarizer(call: Call, x: np.ndarray) -> np.ndarray:
    require(not np.isnan(x).any(), "the input holds NaN")
    return x > call["threshold"]


def _per_feature(values: np.ndarray, x: np.ndarray, name: str) -> np.ndarray:
    features = x.shape[-1] if x.ndim else 1
    require(values.size in (1, features), f"{name} must have 1 or {features} values")
    return values.reshape(()) if values.size == 1 else values


@cold(f"{ML}.Scaler")
def scaler(call: Call, x: np.ndarray) -> np.ndarray:
    offset, scale = (
        _per_feature(np.array(call.get(name, default), np.float32), x, name)
        for name, default in (("offset", 0), ("scale", 1))
    )
    return (x - offset) * scale


@cold(f"{ML}.Imputer")
def imputer(call: Call, x: np.ndarray) -> np.ndarray:
    kind = "float" if x.dtype.kind == "f" else "int64"
    name, missing = f"imputed_value_{kind}s", call[f"replaced_value_{kind}"]
    values = _per_feature(np.array(call.get(name, ()), x.dtype), x, name)
    return np.where(np.isnan(x) if np.isnan(missing) else x == missing, values, x)


@cold(f"{ML}.Normalizer")
def normalizer(call: Call, x: np.ndarray) -> np.ndarray:
    rows, norm = as_rows(x).astype(np.float64), call.choice("norm", "MAX", "L1", "L2")
    sizes = rows.max(1, initial=-np.inf) if norm == "MAX" else np.linalg.norm(rows, int(norm[1]), axis=1)
    return (rows / np.where(sizes == 0, 1, sizes)[:, None]).reshape(x.shape)


@cold(f"{ML}.FeatureVectorizer")
def feature_vectorizer(call: Call, *inputs: np.ndarray) -> np.ndarray:
    widths = call.get("inputdimensions", ())
    require(len(widths) == len(inputs) and min(widths) >= 0, "inputdimensions must give each input a width")
    matrices = [x.reshape(len(x), np.prod(x.shape[1:])) if x.ndim > 1 else x.reshape(1, -1) for x in inputs]
    cropped = [matrix[:, :width].astype(np.float32) for matrix, width in zip(matrices, widths)]
    return np.hstack([np.pad(m, [(0, 0), (0, width - m.shape[1])]) for m, width in zip(cropped, widths)])


# NaN is a key like any other, and a dict finds it only by identity.
_NAN = object()


def _keys(array: np.ndarray) -> list:
    return [key if key == key else _NAN for key in array.reshape(-1).tolist()]


def _positions(table: dict, x: np.ndarray) -> np.ndarray:
    """-1 for a key that is not in the table."""
    return np.array([table.get(key, -1) for key in _keys(x)], np.intp).reshape(x.shape)


def _suffix(dtype: np.dtype | None) -> str:
    return "string" if dtype is None or dtype == STRING else "float" if dtype.kind == "f" else "int64"


@once_per_node
def _encoding(call: Call) -> tuple[dict, np.ndarray]:
    """Each key's position, and the values with the default after them."""
    source, target = _suffix(call.input_types[0]), _suffix(call.output_types[0])
    if call.op_type == "CategoryMapper":
        keys, values = call.get(f"cats_{source}s", ()), call.get(f"cats_{target}s", ())
    elif call.version == 1:
        classes = call.get("classes_strings", ())
        keys, values = (classes, range(len(classes)))[:: 1 if source == "string" else -1]
    else:
        keys = call.get("keys_tensor", call.get(f"keys_{source}s", ()))
        values = call.get("values_tensor", call.get(f"values_{target}s", ()))
    default = np.reshape(call.get("default_tensor", np.array(call[f"default_{target}"], object)), -1)
    require(len(keys) == len(values), "it needs as many values as keys")
    require(default.size == 1, "default_tensor must have one element")
    table = {key: position for position, key in enumerate(_keys(np.array(keys, call.input_types[0])))}
    return table, np.array([*values, default[0]], call.output_types[0])


@cold(f"{ML}.LabelEncoder", f"{ML}.CategoryMapper")
def label_encoder(call: Call, x: np.ndarray) -> np.ndarray:
    table, values = _encoding(call)
    return values[_positions(table, x)]


@cold(f"{ML}.OneHotEncoder")
def one_hot_encoder(call: Call, x: np.ndarray) -> np.ndarray:
    name = "cats_strings" if x.dtype == STRING else "cats_int64s"
    require(call.get(name), f"it needs {name}")
    table = {category: position for position, category in enumerate(call[name])}
    positions = _positions(table, np.trunc(x) if x.dtype.kind == "f" else x)
    require(call["zeros"] or (positions >= 0).all(), "a category is unknown, and zeros is 0")
    return positions[..., None] == np.arange(len(call[name]))


@cold(f"{ML}.DictVectorizer")
def dict_vectorizer(call: Call, mapping: dict) -> np.ndarray:
    vocabulary = call.get("string_vocabulary") or call.get("int64_vocabulary")
    require(vocabulary, "it needs a vocabulary")
    require(
        all(type(key) is type(vocabulary[0]) for key in mapping), "the keys are not the vocabulary's type"
    )
    dtype = call.output_types[0]
    return np.array([[mapping.get(key, "" if dtype == STRING else 0) for key in vocabulary]], dtype)


@cold(f"{ML}.CastMap")
def cast_map(call: Call, mapping: dict) -> np.ndarray:
    keys, dtype = sorted(mapping), call.output_types[0]
    values = np.array([mapping[key] for key in keys], call.input_types[0])
    if dtype == STRING and values.dtype != STRING:
        # ONNX Runtime spells a float differently here than in Cast.
        values = np.array([f"{number:f}" for number in values], STRING)
    values = converted(values, dtype)
    if call.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        return values[None]
    require(call["max_map"] > 0 and min(keys, default=0) >= 0, "max_map and the keys cannot be negative")
    cast, padding = dict(zip(keys, values)), "0.f" if dtype == STRING else 0
    return np.array([[cast.get(key, padding) for key in range(call["max_map"])]], dtype)


@cold(f"{ML}.ZipMap")
def zip_map(call: Call, x: np.ndarray) -> list[dict]:
    labels, rows = class_labels(call).tolist(), as_rows(x)
    require(rows.shape[1] == len(labels), f"there are {len(labels)} labels for {rows.shape[1]} scores")
    return [dict(zip(labels, row)) for row in rows.tolist()]
