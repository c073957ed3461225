"""Operators on strings."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from tercet import dtypes
from tercet.dtypes import STRING
from tercet.errors import NodeError, require
from tercet.graph.nodes import dtype_of, inputs_of
from tercet.ops.cold.adapter import cold, once_per_node
from tercet.ops.definition import Call
from tercet.ops.schemas import declare


def _refuses_numbers(node: ir.Node) -> str | None:
    types = [dtype_of(value) for value in (*inputs_of(node), *node.outputs)]
    names = " and ".join(dict.fromkeys(map(dtypes.name_of, types)))
    return None if STRING in types else f"{node.op_type} on {names} is not supported"


@cold("Equal", refuses=_refuses_numbers)
def equal(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.equal(a, b)


@cold("Cast", since=9, refuses=_refuses_numbers)
def cast(call: Call, x: np.ndarray) -> np.ndarray:
    return converted(x, call.output_types[0], call.get("saturate", 1))


def converted(x: np.ndarray, dtype: np.dtype, saturate: bool = True) -> np.ndarray:
    """Casts to or from strings, or between plain numbers."""
    if x.dtype != STRING and dtype == STRING:
        return np.array([_spelt(number) for number in x.reshape(-1).tolist()], STRING).reshape(x.shape)
    if x.dtype != STRING or dtype == STRING:
        return x.astype(dtype)
    if "int" in dtype.name:
        # Through 64 bits, so that a number out of range wraps as it does in any other cast.
        whole = [(int(text) if _INTEGER.fullmatch(text) else int(float(text))) % 2**64 for text in x.flat]
        return np.array(whole, np.uint64).astype(dtype).reshape(x.shape)
    numbers = np.array([float(text) for text in x.flat]).reshape(x.shape)
    saturates = saturate and dtype.name.startswith("float8")
    return onnx.numpy_helper.saturate_cast(numbers, dtype) if saturates else numbers.astype(dtype)


_INTEGER = re.compile(r"\s*[-+]?\d+\s*")


def _spelt(number: float) -> str:
    """Floats get eight digits, as in ONNX Runtime."""
    if isinstance(number, int):
        return str(int(number))
    return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")


@cold("StringConcat")
def string_concat(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.add(a, b)


@cold("StringSplit")
def string_split(call: Call, x: np.ndarray) -> tuple:
    """The reference fails on a scalar, and finds one substring in "" where ONNX Runtime finds none."""
    delimiter, limit = call.get("delimiter") or None, call.get("maxsplit", -1)
    rows: list[list[str]] = [text.split(delimiter, limit) if text else [] for text in x.flat]
    return _padded(rows, "", x.shape), np.array([len(row) for row in rows]).reshape(x.shape)


def _padded(rows: list[list[str]], padding: str, shape: tuple[int, ...]) -> np.ndarray:
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], STRING).reshape(*shape, width)


@cold("StringNormalizer")
def string_normalizer(call: Call, x: np.ndarray) -> np.ndarray:
    """Unlike the reference, this keeps accents and empty strings, and leaves the process's locale alone."""
    require(x.ndim == 1 or (x.ndim == 2 and len(x) == 1), "the input must have shape [C] or [1, C]")
    changes: dict[str, Any] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change = changes[call.choice("case_change_action", *changes)]
    key = changes["NONE" if call["is_case_sensitive"] else "LOWER"]
    stopwords = set(map(key, call.get("stopwords", ())))
    kept = [change(word) for word in x.flat if key(word) not in stopwords] or [""]
    return np.array(kept, STRING).reshape(*x.shape[:-1], -1)


_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}


def _compiled(pattern: str) -> re.Pattern:
    """ONNX's patterns are RE2's. What Python spells differently is translated, and what it lacks is an error."""

    def translated(match: re.Match) -> str:
        if match[1] is None:
            return r"\Z" if match[0] == r"\z" else match[0]
        require(match[1] in _POSIX_CLASSES, f"the character class {match[0]!r} is not supported")
        return _POSIX_CLASSES[match[1]]

    try:
        return re.compile(re.sub(r"\\.|\[:(\^?\w+):\]", translated, pattern), re.ASCII)
    except re.error as error:
        raise NodeError(f"the pattern {pattern!r} is not valid, or not supported: {error}") from None


@cold("RegexFullMatch")
def regex_full_match(call: Call, x: np.ndarray) -> np.ndarray:
    pattern = _compiled(call.get("pattern", ""))
    return np.array([pattern.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


_TOKENIZER = declare(
    "com.microsoft.Tokenizer",
    "X:T",
    "Y:T",
    {"T": "string"},
    mark=0,
    mincharnum=1,
    pad_value=OpSchema.AttrType.STRING,
    separators=OpSchema.AttrType.STRINGS,
    tokenexp=OpSchema.AttrType.STRING,
)


@cold(_TOKENIZER)
def tokenizer(call: Call, x: np.ndarray) -> np.ndarray:
    """skl2onnx puts this before every TfIdfVectorizer."""
    require(x.ndim in (1, 2), "the input must have 1 or 2 axes")
    require(bool(call.get("separators")) != bool(call.get("tokenexp")), "it needs separators or tokenexp")
    rows = [_tokens(call, text) for text in x.flat]
    rows = [["\x02", *row, "\x03"] for row in rows] if call["mark"] else rows
    return _padded(rows, call.get("pad_value", ""), x.shape)


def _tokens(call: Call, text: str) -> list[str]:
    tokens = [text]
    if call.get("tokenexp"):
        tokens = [text[start:end] for start, end in _longest_matches(call["tokenexp"], text)]
    elif list(call["separators"]) == [""]:
        tokens = list(text)
    else:
        for separator in call["separators"]:
            tokens = [piece for token in tokens for piece in _split(separator, token)]
    return [token for token in tokens if len(token) >= max(call["mincharnum"], 1)]


def _split(separator: str, text: str) -> list[str]:
    edges = [0, *(edge for span in _longest_matches(separator, text) for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2])]


def _longest_matches(source: str, text: str) -> Iterator[tuple[int, int]]:
    pattern, position = _compiled(source), 0
    while position < len(text) and (match := pattern.search(text, position)):
        start, end = match.span()
        if "|" in source:
            # Python takes the first alternative that matches, and ONNX Runtime the longest.
            end = next((e for e in range(len(text), end, -1) if pattern.fullmatch(text, start, e)), end)
        if end > start:
            yield start, end
        position = max(end, start + 1)


@once_per_node
def _columns_of_grams(call: Call) -> dict[tuple, int]:
    pool = call.get("pool_strings" if call.input_types[0] == STRING else "pool_int64s")
    require(pool, "it has no pool of the input's type")
    edges, columns = [*call["ngram_counts"], len(pool)], call["ngram_indexes"]
    require(edges[0] >= 0 and edges == sorted(edges), "ngram_counts must be rising positions in the pool")
    grams = [
        tuple(pool[start : start + size])
        for size in range(1, len(edges))
        for start in range(edges[size - 1], edges[size], size)
    ]
    require(len(grams) == len(columns) and min(columns) >= 0, "ngram_indexes must give each n-gram a column")
    return dict(zip(grams, columns))


@cold("TfIdfVectorizer")
def tf_idf_vectorizer(call: Call, x: np.ndarray) -> np.ndarray:
    mode, columns = call.choice("mode", "TF", "IDF", "TFIDF"), _columns_of_grams(call)
    shortest, longest, skips = call["min_gram_length"], call["max_gram_length"], call["max_skip_count"]
    require(1 <= shortest <= longest and skips >= 0, "the n-gram lengths or max_skip_count are not valid")
    require(x.ndim <= 2, "the input must have shape [C] or [N, C]")
    rows, width = np.atleast_2d(x).tolist(), max(call["ngram_indexes"]) + 1
    counts = np.zeros((len(rows), width), np.float32)
    for found, row in zip(counts, rows):
        for size in range(shortest, min(longest, len(row)) + 1):
            for step in range(1, 2 + (min(skips, len(row)) if size > 1 else 0)):
                grams = zip(*(row[k * step :] for k in range(size)))
                np.add.at(found, [columns[gram] for gram in grams if gram in columns], 1)
    if mode != "TF":
        # The weights are in the pool's order. The reference takes them to be in the output's.
        weights = np.ones(width, np.float32)
        weights[list(call["ngram_indexes"])] = call.get("weights") or 1
        counts = (counts > 0 if mode == "IDF" else counts) * weights
    return counts if x.ndim == 2 else counts[0]
