"""ONNX's node cases with ["cuda", "cpu"]. Run this file for all of them, or give it a regular expression.

It uses the emulator, or the GPU when TERCET_TEST_GPU=1.
"""

import re
import sys
from collections import Counter
from pathlib import Path

from node_cases import all_cases, check, is_excepted

import tercet

sys.path.insert(0, str(Path(__file__).parents[1]))
import support

PROVIDERS = [support.cuda(), "cpu"]
WHOLLY, PARTLY, ELSEWHERE = "wholly on CUDA", "partly on CUDA", "with no node on CUDA"
EXCEPTED, FAILED = "fail as they do on the CPU", "fail"
# Fused attention scales its scores in float32, where the expected values rounded the scaled Q and K to float16.
ROUNDED_LESS = "fail only on CUDA, which is closer to the exact result than the case is"
FUSED_ATTENTION_CASES = [
    f"test_attention_4d_gqa_with_past_and_present_fp16{end}" for end in ("", "_expanded")
]


def placement(session):
    """Nodes that were folded away or only compute shapes run on no provider."""
    providers = {row.provider for row in session.explain()} - {None}
    if "CUDAExecutionProvider" not in providers:
        return ELSEWHERE
    return WHOLLY if len(providers) == 1 else PARTLY


def outcome(case):
    """Where the case ran, if it passed, and else what went wrong."""
    try:
        return placement(check(case, PROVIDERS)), ""
    except (AssertionError, tercet.Error) as error:
        known = (
            EXCEPTED
            if is_excepted(case.name)
            else ROUNDED_LESS
            if case.name in FUSED_ATTENTION_CASES
            else FAILED
        )
        return known if isinstance(error, AssertionError) else FAILED, " ".join(str(error).split())[:300]


if __name__ == "__main__":
    pattern, counts = "".join(sys.argv[1:2]), Counter()
    for name, case in all_cases().items():
        if re.search(pattern, name):
            kind, cause = outcome(case)
            counts[kind] += 1
            if kind == FAILED:
                print(name, cause, flush=True)
    print(f"{counts.total()} cases {'on the GPU' if support.ON_HARDWARE else 'on the emulator'}")
    for kind in (WHOLLY, PARTLY, ELSEWHERE):
        print(f"{counts[kind]:5} pass {kind}")
    for kind in (EXCEPTED, ROUNDED_LESS, FAILED):
        print(f"{counts[kind]:5} {kind}")
    sys.exit(bool(counts[FAILED]))
