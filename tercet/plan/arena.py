"""Places a plan's temporary buffers in one allocation, reusing the space of those that are dead."""

import bisect
from collections.abc import Iterable, Sequence

from tercet.tensor import Buffer


def place(steps: Sequence[Iterable[Buffer]], alignment: int) -> tuple[dict[Buffer, int], int]:
    """Byte offsets for the buffers that each step touches, and the size of the arena."""
    touched = [list(dict.fromkeys(buffers)) for buffers in steps]
    last_step = {buffer: step for step, buffers in enumerate(touched) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []
    size = 0

    def span(buffer: Buffer) -> int:
        return -(-buffer.nbytes // alignment) * alignment

    for step, buffers in enumerate(touched):
        for buffer in (buffer for buffer in buffers if buffer not in offsets):
            start = 0
            for begin, end in live:
                if begin - start >= span(buffer):
                    break
                start = end
            offsets[buffer] = start
            bisect.insort(live, (start, start + span(buffer)))
            size = max(size, start + span(buffer))
        for buffer in (buffer for buffer in buffers if last_step[buffer] == step):
            live.remove((offsets[buffer], offsets[buffer] + span(buffer)))
    return offsets, size
