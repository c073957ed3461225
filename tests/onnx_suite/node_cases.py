"""ONNX's node cases, and how a result is judged. Run this file with a regular expression to try some."""

import functools
import re
import sys
import warnings

import numpy as np
import onnx

import tercet
from tercet.backend import backend_for

# Every case that does not pass, and why. Each must still fail, so that this list cannot go stale.
EXCEPTIONS = {
    r"test_bernoulli(_double|_seed)?(_expanded)?": "the expected values are one random draw",
    r"test_training_dropout(_default)?(_mask)?": "the expected values are one random draw",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the taps that ceil_mode pushes past the padding"
    ),
    r"test_attention_4d_causal_fp16(_expanded)?": "the expected values were summed in float16",
}


def is_excepted(name):
    return any(re.fullmatch(pattern, name) for pattern in EXCEPTIONS)


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def assert_same(actual, expected, rtol, atol):
    """The tolerances are the case's own. bfloat16 gets what ONNX's runner gives it."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected)
        assert expected is None or len(actual) == len(expected)
        for pair in zip(actual or [], expected or []):
            assert_same(*pair, rtol, atol)
    elif expected.dtype.kind in "OUS":
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)


def check(case, providers=("cpu",)):
    """Raises unless the case passes. Returns its session."""
    prepared = backend_for(list(providers)).prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(as_value(list(inputs)))), as_value(list(outputs)), case.rtol, case.atol)
    return prepared.session


if __name__ == "__main__":
    chosen = [case for name, case in all_cases().items() if re.search(sys.argv[1], name)]
    failures = 0
    for case in chosen:
        try:
            check(case, sys.argv[2:] or ["cpu"])
        except Exception as error:
            failures += 1
            kind = "refused" if isinstance(error, tercet.Error) else type(error).__name__
            print(case.name, kind, " ".join(str(error).split())[:220], flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} pass")
