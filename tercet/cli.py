"""The `tercet` command."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from tercet import __version__
from tercet.errors import Error

_COMMANDS = {
    "run": ("tercet.commands.run", "run a model, and print its placement, output shapes and latency"),
    "parity": ("tercet.parity.command", "check the pooling, scatter and sampling kernels on this machine"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tercet", description="An ONNX inference runtime.")
    parser.add_argument("--version", action="version", version=f"tercet {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        module = importlib.import_module(module_name)
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    arguments = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return arguments.main(arguments)
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            # Whoever was reading has stopped; without this, the flush at exit would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
