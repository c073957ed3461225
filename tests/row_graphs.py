"""Seeded random chains of maps, views and reductions, for the tests of row fusion."""

import numpy as np
import support

TYPE_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16", "float64": "double"}
SHAPES = [(2, 3, 8), (3, 4, 5), (2, 4, 4, 4), (6, 40), (1, 6, 6), (2, 8, 3, 12), (4, 4)]
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp")


class _Builder:
    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.lines, self.feeds, self.constants, self.shapes = [], {}, {}, {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def fed(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.random.standard_normal(shape).astype(self.dtype)
        return name

    def integers(self, values):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.array(values, np.int64)
        return name

    def node(self, text, shape):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.shapes[name] = tuple(shape)
        return name

    def partner(self, shape):
        """An earlier value that broadcasts to the shape, or a new input that does."""
        fits = [
            name
            for name, other in self.shapes.items()
            if len(other) == len(shape) and all(n in (1, m) for n, m in zip(other, shape))
        ]
        return (
            self.pick(fits) if self.random.random() < 0.7 else self.fed([self.pick((n, n, 1)) for n in shape])
        )

    def extend(self, x, axes):
        shape, roll = self.shapes[x], self.random.random()
        if roll < 0.3:
            return self.node(f"{self.pick(('Add', 'Sub', 'Mul', 'Max'))}({x}, {self.partner(shape)})", shape)
        if roll < 0.4:
            return self.node(f"{self.pick(('Tanh', 'Neg', 'Sigmoid'))}({x})", shape)
        if roll < 0.7:
            kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
            summary = self.node(f"{self.pick(REDUCTIONS)}({x}, {self.integers(axes)})", kept)
            if self.random.random() < 0.6:
                summary = self.node(f"Tanh({summary})", kept)
            return self.node(
                f"Sub({self.pick([n for n, s in self.shapes.items() if s == shape])}, {summary})", shape
            )
        if roll < 0.8:
            return self.node(f"{self.pick(('Softmax', 'LogSoftmax'))}<axis = {axes[-1]}>({x})", shape)
        order = self.random.permutation(len(shape)).tolist()
        permuted = [shape[axis] for axis in order]
        if roll < 0.88:
            return self.node(f"Transpose<perm = {order}>({x})", permuted)
        if roll < 0.92:
            return self.node(f"Reshape({x}, {self.integers(permuted)})", permuted)
        if roll < 0.96:
            bounds = ", ".join(self.integers([value]) for value in (-1, -1000, order[0], -1))
            return self.node(f"Slice({x}, {bounds})", shape)
        return self.node(f"Concat<axis = 0>({x}, {x})", (2 * shape[0], *shape[1:]))


def random_chain(seed, dtype=np.float32, nodes=7):
    """A model and its feeds. Some values in the middle of the chain are outputs too."""
    builder = _Builder(seed, np.dtype(dtype))
    shape = builder.pick(SHAPES)
    x = builder.node(f"Identity({builder.fed(shape)})", shape)
    for step in range(nodes):
        if step == 0 or builder.random.random() < 0.15:
            axes = sorted(builder.random.choice(len(shape), builder.pick((1, 1, 2)), replace=False).tolist())
        x = builder.extend(x, axes)
    kind = TYPE_NAMES[builder.dtype.name]

    def declared(name, shape):
        return f"{kind}[{','.join(map(str, shape))}] {name}"

    inputs = ", ".join(declared(name, array.shape) for name, array in builder.feeds.items())
    shown = [name for name in builder.shapes if name == x or builder.random.random() < 0.15]
    outputs = ", ".join(declared(name, builder.shapes[name]) for name in shown)
    body = "\n".join(builder.lines)
    return support.model(
        f"chain ({inputs}) => ({outputs}) {{\n{body}\n}}", **builder.constants
    ), builder.feeds
