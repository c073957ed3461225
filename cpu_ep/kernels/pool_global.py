"""Global pooling. A long plane is reduced in stages, which spreads the work and keeps sums accurate.

Both kernels write [image, part, channel]. Only the first stage prepares values, and only the last finishes.
"""

from collections.abc import Callable

import numpy as np

from cpu_ep.kernels.elementwise import cut
from cpu_ep.kernels.intrinsics import Pointer, iota, load, reduce_lanes, splat, store, where
from cpu_ep.kernels.reducers import Reducer, reducer, unchanged
from tercet.dtypes import INT32


def _stage(kind: str, p: float, dtype: np.dtype, is_first: bool, is_last: bool) -> Reducer:
    whole = reducer(kind, p, dtype)
    return whole._replace(
        prepare=whole.prepare if is_first else unchanged, finish=whole.finish if is_last else unchanged
    )


def channels_first(
    kind: str, p: float, dtype: np.dtype, is_first: bool, is_last: bool, lanes: int
) -> Callable[..., None]:
    identity, prepare, combine, finish = _stage(kind, p, dtype, is_first, is_last)
    across = "maximum" if kind == "max" else "add"

    def kernel(first: int, last: int, x: Pointer, y: Pointer, length: int, parts: int, divisor: int) -> None:
        """An item is one part of one plane, read as whole vectors."""
        for item in range(first, last):
            source, count = x + item * length, length
            if not is_last:
                begin = cut(length, parts, item % parts)
                source, count = (
                    x + (item // parts * length + begin),
                    cut(length, parts, item % parts + 1) - begin,
                )
            # The last vector is moved back to fit, and the lanes that others cover are left out.
            is_new = iota(INT32, lanes) >= (-count & (lanes - 1))
            total = where(is_new, prepare(load(source + (count - lanes), lanes)), identity)
            for i in range(0, count - lanes, lanes):
                total = combine(total, prepare(load(source + i, lanes)))
            store(y + item, finish(reduce_lanes(total, across), divisor))

    return kernel


def channels_last(
    kind: str, p: float, dtype: np.dtype, is_first: bool, is_last: bool, lanes: int
) -> Callable[..., None]:
    identity, prepare, combine, finish = _stage(kind, p, dtype, is_first, is_last)

    def kernel(
        first: int, last: int, x: Pointer, y: Pointer, length: int, parts: int, divisor: int, channels: int
    ) -> None:
        """An item is one vector of channels over one part of an image's pixels."""
        vectors = -(-channels // lanes)
        for item in range(first, last):
            result, c = item // vectors, min(item % vectors * lanes, channels - lanes)
            source = x + (result // parts * length * channels + c)
            total = splat(identity, dtype, lanes)
            for pixel in range(cut(length, parts, result % parts), cut(length, parts, result % parts + 1)):
                total = combine(total, prepare(load(source + pixel * channels, lanes)))
            store(y + (result * channels + c), finish(total, divisor))

    return kernel
