"""Collects the primitives that lowerings emit."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from tercet import dtypes
from tercet.errors import NodeError
from tercet.formula import Formula, Term
from tercet.primitives import Map, Primitive
from tercet.tensor import Buffer, Layout, Order, Shape, Tensor, dense_strides, order_of


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        long = set(extents) - {1}
        if len(long) > 1:
            raise NodeError(
                f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
            )
        result.append(long.pop() if long else 1)
    return tuple(result)


def leading_order(tensors: Sequence[Tensor], rank: int, layout: Layout | None = None) -> Order | None:
    """How a result should lie: as the first of the largest inputs that are not constants.

    Axes of extent 1 and those that repeat have no place in that order. `layout` gives them one, if it fits.
    """

    def walked(tensor: Tensor, order: Order) -> list[int]:
        return [axis for axis in order if tensor.shape[axis] != 1 and tensor.strides[axis]]

    full = [tensor for tensor in tensors if tensor.rank == rank and not tensor.is_constant]
    if not full:
        return None
    leader = max(
        full, key=lambda tensor: sum(n != 1 and s != 0 for n, s in zip(tensor.shape, tensor.strides))
    )
    order = leader.order
    fits = layout and walked(leader, order_of(layout, rank)) == walked(leader, order)
    return order_of(layout, rank) if fits else order


class Derived:
    """The tensors that lowerings have computed from a model's constants. They outlive each binding."""

    def __init__(self, constants: Iterable[Tensor] = ()) -> None:
        self.sources: set[Buffer] = {tensor.buffer for tensor in constants}
        self.tensors: dict[Hashable, Tensor] = {}


class Trace:
    def __init__(
        self,
        evaluate: Callable[[list[Primitive]], None],
        derived: Derived | None = None,
        transposed_conv: bool = False,
    ) -> None:
        # Whether the provider runs a transposed `Conv`.
        self.transposed_conv = transposed_conv
        self.primitives: list[Primitive] = []
        # The label of the node that is being lowered.
        self.node = ""
        self._evaluate = evaluate
        self._derived = derived or Derived()
        self._relaid: dict[tuple[Tensor, Shape], Tensor] = {}

    @contextlib.contextmanager
    def on_host(self, wanted: bool) -> Iterator[None]:
        """If `wanted`, what is emitted inside reads only constants and is run at once, yielding constants."""
        start = len(self.primitives)
        yield
        if wanted and self.primitives[start:]:
            self._evaluate(self.primitives[start:])
            del self.primitives[start:]

    def once(self, name: Hashable, compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """`compute(*operands)`, kept for every later binding if the operands are constants of the model.

        `name` must tell apart all that could be computed from the same operands.
        """
        derived, key = self._derived, (name, *operands)
        if not all(operand.buffer in derived.sources for operand in operands):
            return compute(*operands)
        if key not in derived.tensors:
            with self.on_host(True):
                result = compute(*operands)
            derived.tensors[key] = result
        return derived.tensors[key]

    def emit(self, primitive: Primitive) -> None:
        if all(tensor.size for tensor in primitive.writes()):
            self.primitives.append(primitive)

    def map(self, function: Callable[..., Term], *operands: Tensor, dtype: np.dtype | None = None) -> Tensor:
        """A new tensor of `function` over the broadcast operands, by default of the first one's type."""
        shape = broadcast_shape(*(operand.shape for operand in operands))
        y = Tensor.empty(shape, dtype or operands[0].dtype, leading_order(operands, len(shape)))
        return self.map_into(y, function, *operands)

    def map_into(self, y: Tensor, function: Callable[..., Term], *operands: Tensor) -> Tensor:
        formula = Formula.of(function, [operand.dtype for operand in operands])
        self.emit(Map(self.node, formula, tuple(operand.broadcast_to(y.shape) for operand in operands), y))
        return y

    def copy(self, source: Tensor, y: Tensor) -> Tensor:
        """Write `source` into y, broadcasting it, and converting it if the types differ."""
        if y.dtype in dtypes.ARITHMETIC:
            self.map_into(y, lambda x: x.cast(y.dtype), source)
        else:
            self.map_into(y.as_bits(), lambda x: x, source.as_bits())
        return y

    def fill(self, y: Tensor, value: float = 0) -> Tensor:
        target = y if y.dtype in dtypes.ARITHMETIC else y.as_bits()
        assert target is y or value == 0
        self.emit(Map(self.node, Formula.constant(value, target.dtype), (), target))
        return y

    def dense(self, x: Tensor, order: Order | None = None) -> Tensor:
        """x with its elements adjacent in this axis order: a view if they are, and else a copy, made once."""
        strides = dense_strides(x.shape, order or tuple(range(x.rank)))
        if x.is_dense(order):
            return x.view(x.shape, strides)
        if (x, strides) not in self._relaid:
            self._relaid[x, strides] = self.copy(x, Tensor.empty(x.shape, x.dtype, order))
        return self._relaid[x, strides]

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        result = x.reshaped(tuple(shape)) or self.dense(x).reshaped(tuple(shape))
        assert result is not None
        return result
