"""Run a model on random inputs, and print its placement, output shapes and latency."""

import argparse
import statistics
import time
from collections import Counter
from typing import Any

import numpy as np

from tercet import dtypes, registry
from tercet.demo import demo_model
from tercet.errors import InputError
from tercet.explain import table
from tercet.feeds import NodeArg
from tercet.options import SessionOptions
from tercet.session import InferenceSession

# Timing stops at whichever comes first, unless --runs is given.
DEFAULT_RUNS, DEFAULT_SECONDS = 100, 2.0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, extents = text.rpartition("=")
    parts = extents.replace("x", ",").split(",")
    if not name or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like input=1,3,224,224")
    return name, tuple(map(int, parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="an ONNX file (default: a small built-in network)")
    add(
        "--providers",
        nargs="+",
        metavar="NAME",
        help="cuda, openvino or cpu, in order (default: cuda if it works, cpu)",
    )
    add("--layout", choices=("auto", "NCHW", "NHWC"), default="auto", help="for the CPU and CUDA providers")
    add("--emulate", action="store_true", help="run the CUDA provider on the PTX emulator")
    add("--strict", action="store_true", help="make falling back to an unlisted provider an error")
    add(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="INPUT=DIMS",
        help="free dimensions are 1 by default",
    )
    add("--threads", type=_positive, default=0, help="default: every core")
    add(
        "--runs",
        type=_positive,
        help=f"how many calls to time (default: {DEFAULT_RUNS}, or {DEFAULT_SECONDS:g} s of them)",
    )


def _providers(arguments: argparse.Namespace) -> list[tuple[str, dict[str, Any]]]:
    names = [name for listed in arguments.providers or [] for name in listed.split(",") if name]
    if not names:
        names = ["cuda", "cpu"] if arguments.emulate or registry.works(registry.CUDA) else ["cpu"]
    layout = {"layout": arguments.layout}
    options = {registry.CPU: layout, registry.CUDA: layout | {"emulate": arguments.emulate}}
    return [(name, options.get(name, {})) for name in map(registry.long_name, names)]


def _random_input(argument: NodeArg, shape: tuple[int, ...] | None, rng: np.random.Generator) -> np.ndarray:
    """Integers are zero, which is in range for any index."""
    if not argument.type.startswith(("tensor", "optional(tensor")):
        raise InputError(
            f"input {argument.name!r} is a {argument.type}, and this command makes up only tensors"
        )
    shape = shape or tuple(extent if isinstance(extent, int) else 1 for extent in argument.shape)
    try:
        if argument.dtype in dtypes.FLOATS:
            return rng.standard_normal(shape, np.float32).astype(argument.dtype)
        return np.full(shape, "" if argument.dtype == dtypes.STRING else 0, argument.dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"cannot make input {argument.name!r}: {error}") from None


def _describe(argument: NodeArg, value: Any) -> tuple[str, str, object]:
    if isinstance(value, np.ndarray):
        return argument.name, dtypes.name_of(value.dtype), list(value.shape)
    return argument.name, argument.type, "empty" if value is None else f"length {len(value)}"


def _milliseconds(session: InferenceSession, feeds: dict[str, np.ndarray], runs: int | None) -> list[float]:
    times: list[float] = []
    while len(times) < (runs or DEFAULT_RUNS) and (runs or sum(times) < 1000 * DEFAULT_SECONDS):
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(1000 * (time.perf_counter() - start))
    return times


def main(arguments: argparse.Namespace) -> int:
    start = time.perf_counter()
    options = SessionOptions(
        providers=_providers(arguments), strict=arguments.strict, intra_op_num_threads=arguments.threads
    )
    session = InferenceSession(demo_model() if arguments.model is None else arguments.model, options)
    shapes, rng = dict(arguments.shape), np.random.default_rng(0)
    feeds = {a.name: _random_input(a, shapes.pop(a.name, None), rng) for a in session.get_inputs()}
    if shapes:
        raise InputError(f"--shape names {list(shapes)}, and the model's inputs are {list(feeds)}")

    placement = session.explain()
    counts = Counter(row.provider for row in placement if row.provider)
    print(placement, end="\n\n")
    print(
        "Nodes:",
        ", ".join(f"{count} on {name}" for name, count in counts.items()) or "none",
        end="\n\n",
        flush=True,
    )
    try:
        outputs = session.run(None, feeds)
    except InputError as error:
        raise InputError(f"{error}. The inputs are made up; --shape sets their free dimensions") from None
    first = time.perf_counter() - start
    sides = [("Input", session.get_inputs(), feeds.values()), ("Output", session.get_outputs(), outputs)]
    print(table([(side, *_describe(*pair)) for side, *both in sides for pair in zip(*both)]))

    times = _milliseconds(session, feeds, arguments.runs)
    emulated = " (on the PTX emulator, not a GPU)" if arguments.emulate and registry.CUDA in counts else ""
    median, best = statistics.median(times), min(times)
    print(f"\nLatency: median {median:.3f} ms, best {best:.3f} ms of {len(times)} runs{emulated}")
    print(f"Loading, compiling and the first run took {first:.2f} s")
    return 0
