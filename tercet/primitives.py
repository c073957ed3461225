"""The few operations that every operator lowers to. Providers own only the loops that carry them out.

A primitive is already validated, and writes at least one element. Its tensors may start at any offset.
"Dense in `layout`" means `tensor.is_dense(order_of(layout, rank))`, with canonical strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal, NamedTuple, Self

from tercet.formula import Formula
from tercet.tensor import Layout, Shape, Tensor


@dataclass(frozen=True)
class Primitive:
    # How errors name the node that this came from.
    node: str

    written: ClassVar[tuple[str, ...]] = ("y",)

    def _tensors(self, names: tuple[str, ...]) -> Iterator[Tensor]:
        for name in names:
            value = getattr(self, name)
            yield from (t for t in (value if isinstance(value, tuple) else [value]) if isinstance(t, Tensor))

    def writes(self) -> list[Tensor]:
        return list(self._tensors(self.written))

    def reads(self) -> list[Tensor]:
        return list(self._tensors(tuple(f.name for f in fields(self) if f.name not in self.written)))

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                changed[field.name] = change(value)
            elif field.name == "operands":
                changed[field.name] = tuple(change(operand) for operand in value)
        return replace(self, **changed)


@dataclass(frozen=True)
class Map(Primitive):
    """y = formula(*operands), element by element. Copies, transposes and fills are maps too.

    Operands have y's shape and any strides: zero where they broadcast, negative where they run backwards.
    y may be part of a buffer. Every type is in `dtypes.ARITHMETIC`. Storing rounds the result to y's type.
    """

    formula: Formula
    operands: tuple[Tensor, ...]
    y: Tensor

    @property
    def is_copy(self) -> bool:
        return len(self.operands) == 1 and self.formula.steps[-1].op == "input"


class Window(NamedTuple):
    """Along each spatial axis, tap k of output o reads input o * stride - pad_begin + k * dilation."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads_begin: Shape
    # With ceil_mode the last window may reach past these.
    pads_end: Shape

    def with_rank(self, rank: int) -> Window:
        """The same window behind leading axes of extent 1."""
        lead = rank - len(self.kernel)
        return Window(*((fill,) * lead + values for fill, values in zip((1, 1, 1, 0, 0), self)))


@dataclass(frozen=True)
class Pool(Primitive):
    """Reduces each window of x [N, C, 1 to 3 spatial axes]. x, y and indices are dense in `layout`.

    max: NaN propagates. The index is that of the first NaN, or else of the first largest tap, in row-major
    window order: (n * C + c) * plane size + the position in the plane, column-major if `column_major`.
    average: divides by the number of taps in the input, or in the padded input if `count_padding`.
    lp: (sum |x| ** p) ** (1 / p). sum: only over whole planes, for the Reduce operators.
    A window with no tap in the input gives `dtypes.lowest` and index -1 for max, and 0 for the others.

    A provider that asks for them gets formulas of one input: it pools prologue(x), and stores epilogue(result).
    """

    kind: Literal["max", "average", "lp", "sum"]
    layout: Layout
    window: Window
    x: Tensor
    y: Tensor
    indices: Tensor | None = None
    column_major: bool = False
    count_padding: bool = False
    p: float = 2.0
    prologue: Formula | None = None
    epilogue: Formula | None = None

    written = ("y", "indices")

    @property
    def is_global(self) -> bool:
        """One window covers exactly the whole plane. Global operators arrive with one spatial axis."""
        window = self.window
        unpadded = not any(window.pads_begin + window.pads_end) and set(window.dilations) == {1}
        return unpadded and window.kernel == self.x.shape[2:] and set(self.y.shape[2:]) == {1}


@dataclass(frozen=True)
class Reduce(Primitive):
    """Reduces the middle axis of x [outer, n, inner], not empty, into y [outer, inner]. Both are row-major.

    These are the reductions that a global `Pool` is not: "sum", "max" and "min" arrive as integers, which wrap.
    "argmax" and "argmin" write int64: the position of the first NaN, or else of the first extreme, or of the
    last if `select_last`.
    """

    kind: Literal["sum", "prod", "max", "min", "argmax", "argmin"]
    x: Tensor
    y: Tensor
    select_last: bool = False


@dataclass(frozen=True)
class Accumulate(Primitive):
    """y[i, j, k] combines x[i, 0 to j, k], in that order. The last axis has stride 1, and the others any."""

    kind: Literal["sum", "prod", "logsumexp"]
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class TopK(Primitive):
    """The first k of a stable sort of each row of x [rows, n], into y and int64 indices [rows, k].

    All three are row-major. NaN sorts above every number.
    """

    descending: bool
    x: Tensor
    y: Tensor
    indices: Tensor

    written = ("y", "indices")


@dataclass(frozen=True)
class Find(Primitive):
    """y [count] (int64) is where the first true elements of the dense x [n] are, then zeros if they run out."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True, kw_only=True)
class Product(Primitive):
    """A sum of products, with y = epilogue(sum, *operands) if the provider agreed to fuse one.

    The operands are as in `Map`. No tensor is empty.
    """

    y: Tensor
    epilogue: Formula | None = None
    operands: tuple[Tensor, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Conv(Product):
    """x [N, C, 1 to 3 spatial axes] and y are dense in `layout`; w [M, C / groups, *kernel] is any view.

    Only a provider that asks for it gets a `transposed` one: the gradient of the convolution that takes y to x.
    Then w is [C, M / groups, *kernel], and the pads are equal at both ends.
    """

    layout: Layout
    window: Window
    groups: int
    x: Tensor
    w: Tensor
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class MatMul(Product):
    """a [*batch, M, K] times b [*batch, K, N], both with any strides, into a row-major y [*batch, M, N]."""

    a: Tensor
    b: Tensor


@dataclass(frozen=True, kw_only=True)
class Attention(Primitive):
    """y = weighting(softmax(scoring(scale * q k'))) v, computed in float32.

    q is [*batch, L, D], k [*batch, S, D], v [*batch, S, W] and y [*batch, L, W], with at least two batch axes
    and any strides. Both formulas take a float32 and then the operands, which are [*batch, L, S].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    y: Tensor
    scale: float
    scoring: Formula
    weighting: Formula | None
    operands: tuple[Tensor, ...]
    # If set, y is also softmax(plain_scale * q k' + mask) v, in each row where that is finite, the mask's
    # largest element is of moderate size, and `weighting` changes nothing. The mask has q's type.
    plain_scale: float | None = None
    mask: Tensor | None = None


class IndexedAxis(NamedTuple):
    extent: int
    stride: int


@dataclass(frozen=True)
class Scatter(Primitive):
    """For each position p of `updates`, in row-major order, combines updates[p] into an element of y's buffer.

    That element is y[p], moved by index * stride along each of `axes`; the indices are indices[p, :].
    `y` has the shape of `updates`. Two positions can meet only if they differ just in the axes where
    y's stride is 0; along the others they are independent. `indices` has one more axis, of len(axes) (which
    may be 0), is int32 or int64, and has stride 0 along the axes of a slice that one index moves whole.

    If `ravelled`, that last axis has one index, which counts row-major through `axes` (N, C, plane).
    An index must be in [0, extent), or in [-extent, extent) if `negative_indices`. Any other is reported
    with `bad_index`, and writes nothing.

    "none" arrives as unsigned integers, and the last position wins. Reductions arrive as integers, floats
    or, for "mul" alone, complex numbers; NaN propagates. For "add" and "mul" on 16-bit floats, y is float32.
    y's buffer is one dense tensor, and already holds the data. If `ravelled` it does not: the primitive
    writes zeros wherever no update lands.

    Given a `prologue`, which a provider must ask for, the buffer of `updates` is never written. It stands for
    the bits of prologue(*operands), in row-major order.
    """

    reduction: Literal["none", "add", "mul", "min", "max"]
    axes: tuple[IndexedAxis, ...]
    indices: Tensor
    updates: Tensor
    y: Tensor
    ravelled: bool = False
    negative_indices: bool = True
    # No two positions meet, whatever the inputs hold.
    unique: bool = False
    prologue: Formula | None = None
    operands: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Gather(Primitive):
    """y[i, j, k] = x[i, indices[j], k], on row-major unsigned integers. Indices may count from the end."""

    x: Tensor
    indices: Tensor
    y: Tensor


@dataclass(frozen=True)
class RoiAlign(Primitive):
    """x [N, C, H, W] and y [R, C, h, w] are dense in `layout`; rois [R, 4] and batch [R] (int64) row-major.

    A sample more than one pixel outside the image counts as 0. "max" takes the largest weighted corner of
    any sample, and NaN propagates. A bin with no samples is 0. A batch index outside [0, N) is reported with
    `bad_index`. A box that is not finite, or that asks for over MAX_SAMPLES along a bin's side, gives NaN.
    """

    mode: Literal["avg", "max"]
    layout: Layout
    half_pixel: bool
    # Samples along each side of a bin; 0 means the bin's size, rounded up.
    sampling_ratio: int
    spatial_scale: float
    x: Tensor
    rois: Tensor
    batch: Tensor
    y: Tensor

    MAX_SAMPLES: ClassVar[int] = 1 << 15


@dataclass(frozen=True)
class GridSample(Primitive):
    """x [N, C, 2 or 3 spatial axes], not empty, and y are dense in `layout`. grid is row-major.

    For "linear" and "cubic", x and y are floats of one type; "nearest" (ties to even) gets unsigned integers.
    Coordinates are computed in float64 if the grid is float64, and else in float32. Padding applies to each
    tap. Taps outside the image are not read under "zeros", so a NaN at the edge does not leak. A coordinate
    that is NaN, or is infinite under "reflection", gives NaN, or zero bits for "nearest".
    """

    mode: Literal["nearest", "linear", "cubic"]
    padding: Literal["zeros", "border", "reflection"]
    align_corners: bool
    layout: Layout
    x: Tensor
    grid: Tensor
    y: Tensor


def bad_index(primitive: Primitive, index: int) -> str:
    """The message for an index that a kernel found out of range."""
    if isinstance(primitive, RoiAlign):
        limit = f"a batch of {primitive.x.shape[0]}"
    elif isinstance(primitive, Gather):
        limit = f"an axis of size {primitive.x.shape[1]}"
    else:
        assert isinstance(primitive, Scatter)
        extents = [axis.extent for axis in primitive.axes]
        limit = f"an axis of size {extents[0]}" if len(extents) == 1 else f"axes of sizes {extents}"
    return f"{primitive.node}: index {index} is out of range for {limit}"
