"""Calls functions in another process, so that a crash or a hang costs one case and not the rest."""

import importlib
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any


class CaseError(Exception):
    """A case failed. A function that raises this itself says that its process is still fit for use."""


def _serve(connection: Connection, module: str) -> None:
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("returned", getattr(importlib.import_module(module), function)(*arguments)))
        except CaseError as error:
            connection.send(("failed", str(error)))
        except Exception as error:
            traceback.print_exc()
            connection.send(("broke", f"{type(error).__name__}: {error}"))


class Worker:
    """Starts on the first call, and again after any error that may have left CUDA unusable."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: multiprocessing.process.BaseProcess | None = None

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        if self._process is None:
            # A forked child cannot use CUDA if its parent has.
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._module), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, arguments))
            answered = self._connection.poll(seconds)
            ending, value = (
                self._connection.recv() if answered else ("broke", f"timed out after {seconds:g} s")
            )
        except (EOFError, OSError):
            self._process.join(seconds)
            ending, value = "broke", f"crashed with exit code {self._process.exitcode}"
        if ending == "broke":
            self.stop()
        if ending != "returned":
            raise CaseError(value)
        return value

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
