"""No rewrite changes a result: seeded random graphs, against ONNX Runtime with its optimisations off.

The graphs mix views, elementwise operators, constants and shape arithmetic, so that they exercise folding,
shape nodes, layouts, fusion and copy elision together. Every value is a small whole number, so results are exact.
"""

import math

import numpy as np
import pytest
from support import cpu, cuda, model, run_ort, session

import tercet

LARGEST_SIZE = 2000
# Below this, float32 holds every whole number, in whatever order a sum is formed.
LARGEST_VALUE = 2**24


class RandomGraph:
    """Each public method adds one operator on `x`, if it suits x's shape."""

    def __init__(self, seed, length):
        self._rng = np.random.default_rng(seed)
        self._lines, self._constants = [], {}
        self.feeds = {"x": self._numbers((2, 4, 3, 4))}
        self._shapes = {"x": self.feeds["x"].shape}
        # An upper bound on each value's magnitude.
        self._bounds = {"x": 2}
        operators = [getattr(self, name) for name in vars(RandomGraph) if not name.startswith("_")]
        while len(self._shapes) <= length:
            x = self._pick(*list(self._shapes)[-3:])
            self._pick(*operators, self.binary, self.transpose)(x, self._shapes[x])
        names = list(self._shapes)[1:]
        outputs = ", ".join(f"float[] {name}" for name in sorted({*names[-2:], self._pick(*names)}))
        declared = self._pick("2, 4, 3, 4", "N, 4, H, W")
        self.text = f"g (float[{declared}] x) => ({outputs}) {{\n" + "\n".join(self._lines) + "\n}"
        self.proto = model(self.text, **self._constants)

    def _pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _numbers(self, shape):
        return np.asarray(self._rng.integers(-2, 3, shape), np.float32)

    def _node(self, text):
        self._lines.append(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}"

    def _constant(self, value):
        name = f"c{len(self._constants)}"
        self._constants[name] = np.asarray(value)
        return name

    def _value(self, text, shape, bound):
        if math.prod(shape) <= LARGEST_SIZE and len(shape) <= 5 and bound <= LARGEST_VALUE:
            name = self._node(text)
            self._shapes[name], self._bounds[name] = tuple(shape), bound

    def _integers(self, values):
        """As a constant, or computed from the shape of another value."""
        source = self._pick(*self._shapes)
        if not (len(values) and self._shapes[source]) or self._pick(True, False):
            return self._constant(np.int64(values))
        axes = self._rng.integers(len(self._shapes[source]), size=len(values))
        extents = self._node(f"Gather({self._node(f'Shape({source})')}, {self._constant(axes)})")
        return self._node(f"Add({extents}, {self._constant(values - np.take(self._shapes[source], axes))})")

    def _partner(self, shape, broadcasts=True):
        """An earlier value or a constant to go with this shape, and its bound."""
        fitting = [name for name, other in self._shapes.items() if other == shape]
        if self._rng.random() < 0.6:
            return (name := self._pick(*fitting)), self._bounds[name]
        if broadcasts:
            shape = [self._pick(extent, 1) for extent in shape[self._rng.integers(len(shape) + 1) :]]
        constant = self._constant(self._numbers(shape))
        return self._pick(constant, self._node(f"Neg({constant})")), 2

    def unary(self, x, shape):
        self._value(f"{self._pick('Relu', 'Neg', 'Identity')}({x})", shape, self._bounds[x])

    def binary(self, x, shape):
        other, bound = self._partner(shape)
        name, operands = self._pick("Add", "Sub", "Mul"), ", ".join(self._rng.permutation([x, other]))
        self._value(f"{name}({operands})", shape, (self._bounds[x] + 1) * (bound + 1))

    def fill(self, x, shape):
        filled = self._node(f"ConstantOfShape<value = float[1] {{2}}>({self._node(f'Shape({x})')})")
        self._value(self._pick(f"Sub({filled}, {x})", f"Neg({filled})"), shape, self._bounds[x] + 2)

    def add_size(self, x, shape):
        size = self._node(f"Cast<to=1>({self._node(f'Size({x})')})")
        self._value(f"Add({x}, {size})", shape, self._bounds[x] + LARGEST_SIZE)

    def transpose(self, x, shape):
        axes = self._rng.permutation(len(shape)).tolist()
        axes = self._pick(axes, [0, 2, 3, 1], [0, 3, 1, 2]) if len(shape) == 4 else axes
        if shape:
            self._value(f"Transpose<perm={axes}>({x})", [shape[axis] for axis in axes], self._bounds[x])

    def reshape(self, x, shape):
        left, target = math.prod(shape), []
        for _ in range(self._rng.integers(4)):
            target.append(self._pick(*(n for n in range(1, 7) if left % n == 0)))
            left //= target[-1]
        self._value(f"Reshape({x}, {self._integers([*target, -1])})", [*target, left], self._bounds[x])

    def expand(self, x, shape):
        target = [self._pick(1, 3) if extent == 1 else extent for extent in self._pick(shape, (1, *shape))]
        self._value(f"Expand({x}, {self._integers(target)})", target, self._bounds[x])

    def _along_an_axis(self, x, shape, node):
        if shape:
            axis = self._rng.integers(len(shape))
            text, extents, bound = node(axis, shape[axis])
            self._value(text, (*shape[:axis], *extents, *shape[axis + 1 :]), max(bound, self._bounds[x]))

    def slice(self, x, shape):
        def node(axis, extent):
            start, step = self._rng.integers(extent), self._pick(1, 2, -1)
            bounds = ", ".join(self._integers([n]) for n in (start, 9999 * step, axis, step))
            return f"Slice({x}, {bounds})", [len(range(extent)[start::step])], 0

        self._along_an_axis(x, shape, node)

    def concat(self, x, shape):
        other, bound = self._partner(shape, broadcasts=False)
        self._along_an_axis(x, shape, lambda axis, n: (f"Concat<axis={axis}>({other}, {x})", [2 * n], bound))

    def pad(self, x, shape):
        def node(axis, extent):
            pads, mode = self._rng.integers(0, 2, 2), self._pick("constant", "edge")
            text = f'Pad<mode="{mode}">({x}, {self._integers(pads)}, , {self._constant([axis])})'
            return text, [extent + pads.sum()], 0

        self._along_an_axis(x, shape, node)

    def gather(self, x, shape):
        def node(axis, extent):
            indices = self._rng.integers(-extent, extent, self._pick((), (1,), (3,)))
            given = self._integers(indices) if indices.ndim else self._constant(indices)
            return f"Gather<axis={axis}>({x}, {given})", indices.shape, 0

        self._along_an_axis(x, shape, node)

    def scatter(self, x, shape):
        def node(axis, extent):
            indices = self._constant(self._rng.integers(extent, size=shape))
            updates, bound = self._partner(shape, broadcasts=False)
            text = f'ScatterElements<axis={axis}, reduction="add">({x}, {indices}, {updates})'
            return text, [extent], self._bounds[x] + extent * bound

        self._along_an_axis(x, shape, node)

    def pool(self, x, shape):
        if len(shape) == 4:
            self._value(f"MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>({x})", shape, self._bounds[x])

    def conv(self, x, shape):
        if len(shape) == 4:
            w = self._constant(self._numbers((shape[1], shape[1], 1, 1)))
            self._value(
                f"{self._pick('Conv', 'ConvTranspose')}({x}, {w})", shape, self._bounds[x] * 2 * shape[1]
            )

    def matmul(self, x, shape):
        if shape and shape[-1] <= 16:
            w = self._constant(self._numbers((shape[-1], shape[-1])))
            self._value(f"MatMul({x}, {w})", shape, self._bounds[x] * 2 * shape[-1])


def check(seed, provider, **options):
    graph = RandomGraph(seed, length=12)
    ready, expected = (
        session(graph.proto, provider, **options),
        run_ort(graph.proto, graph.feeds, optimize=False),
    )
    # The second run finds whatever the first overwrote.
    for _ in range(2):
        for result, wanted in zip(ready.run(None, graph.feeds), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, graph.text, strict=True)


@pytest.mark.parametrize("seed", range(24))
def test_rewrites_do_not_change_a_random_graph(seed):
    check(seed, cpu(("auto", "NCHW", "NHWC")[seed % 3]))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_is_the_same_without_fusion(seed):
    check(seed, cpu(), graph_optimization_level=tercet.GraphOptimizationLevel.ORT_DISABLE_ALL)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_is_the_same_on_cuda(seed):
    check(seed, cuda(("NCHW", "NHWC")[seed % 2]))
