"""Streams that put work off for as long as CUDA allows, so that a missing wait gives a wrong result."""

from __future__ import annotations

import contextvars
import itertools
from collections import deque
from weakref import WeakValueDictionary

from gpu_ep.devices.base import DEFAULT_STREAM, Command
from tercet.errors import ProviderError

_handles = itertools.count(DEFAULT_STREAM + 0x100)
_streams: WeakValueDictionary[int, Stream] = WeakValueDictionary()


class Stream:
    """Any thread may queue work. One thread at a time runs that of all streams."""

    def __init__(self, handle: int | None = None) -> None:
        self.handle = handle or next(_handles)
        self._pending: deque[tuple[contextvars.Context, Command]] = deque()
        self._queued = self._started = 0
        self._failure: Exception | None = None
        _streams[self.handle] = self

    def queue(self, command: Command) -> None:
        # The work is counted for whoever queued it.
        self._pending.append((contextvars.copy_context(), command))
        self._queued += 1

    def follow(self, earlier: Stream) -> None:
        mark = earlier._queued
        self.queue(lambda: earlier.advance(mark))

    def advance(self, mark: int | None = None) -> None:
        """Runs the first `mark` commands ever queued, or all. A failure is kept for `synchronize`."""
        while self._pending and (mark is None or self._started < mark):
            context, command = self._pending.popleft()
            self._started += 1
            try:
                if self._failure is None:
                    context.run(command)
            except Exception as error:
                self._failure = error

    def synchronize(self) -> None:
        self.advance()
        if self._failure is not None:
            try:
                raise self._failure
            finally:
                self._failure = None


_default = Stream(DEFAULT_STREAM)


def stream_with(handle: int) -> Stream:
    if (stream := _streams.get(handle)) is None:
        raise ProviderError(f"the emulated GPU has no stream {handle:#x}")
    return stream


def advance_all() -> None:
    for reference in _streams.valuerefs():
        if stream := reference():
            stream.advance()
