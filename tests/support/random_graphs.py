"""Random graphs of the operators that may be batched. Many mix rows, or do so at some widths."""

import random
import re

import numpy as np

from tests.support.graphs import floats, graph, oracle

WIDTH = 4  # every graph runs on one row of this width
_SIZES = """
    shape = Shape(x)  rows = Gather(shape, c{rows})  width = Gather(shape, c{width})
    blocks = Div(width, c4)  pairs = Div(width, c2)  count = Mul(rows, width)
    all_blocks = Mul(rows, blocks)  all_pairs = Mul(rows, pairs)
    by_row = Concat <axis = 0> (rows, m1)
"""
_CONSTANTS = {f"c{n}": [n] for n in range(5)} | {"m1": [-1], "far": [2**62]}
_SIZE_NAMES = ["width", "pairs", "count", "all_blocks", "all_pairs", "c2", "c4"]
_SIZE_NAMES += 2 * ["rows", "blocks", "c1"]


class _Builder:
    def __init__(self, seed, x="NS", e="N1"):
        """`x` and `e` have a letter for each axis: N for the rows, S for the width, or a size."""
        self.rng = random.Random(seed)
        self.lines, self.weights = [], dict(_CONSTANTS)
        self.inputs = f"float[{', '.join(x)}] x, float[{', '.join(e)}] e"
        self.header = _SIZES.format(rows=x.index("N"), width=x.index("S"))
        self.shapes = {
            name: tuple(int({"N": 1, "S": WIDTH}.get(letter, letter)) for letter in letters)
            for name, letters in (("x", x), ("e", e))
        }
        self.feeds = {name: floats(*shape) for name, shape in self.shapes.items()}

    def model(self, inputs, *lines):
        body = "\n".join([self.header, *self.lines, *lines])
        return graph(f"({inputs}) => (float[] y) {{ {body} }}", **self.weights)

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def sizes(self, count, *more):
        """Lines that make a shape of so many axes, which is `t`."""
        names = [self.rng.choice([*_SIZE_NAMES, *more]) for _ in range(count)]
        return f"t = Concat <axis = 0> ({', '.join(names)})\n"

    def candidate(self):
        rng, constant = self.rng, self.constant
        a, b = rng.choice([*self.shapes][-3:]), rng.choice([*self.shapes])
        shape = self.shapes[a]
        rank = len(shape)
        axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
        ones = [1] * rank
        return rng.choice([
            *[lambda: self.sizes(rng.randint(1, 3), "m1", "m1", "c0") + f"r = Reshape({a}, t)"] * 5,
            *[lambda: self.sizes(rank, "c1", "c1", "c1", "c1") + f"r = Tile({b}, t)"] * 4,
            *[lambda: f"r = {rng.choice(['Add', 'Mul', 'Sub'])}({a}, {b})"] * 6,
            lambda: self.sizes(rng.randint(1, 3), "c1") + f"r = Expand({a}, t)",
            lambda: self.sizes(2) + f"k = ConstantOfShape(t)  r = Add({a}, k)",
            lambda: self.sizes(2) + f"k = Tile({constant(floats(1, 2))}, t)  r = Add({a}, k)",
            lambda: f"k = Cast <to = 1> ({rng.choice(_SIZE_NAMES)})  r = Add({a}, k)",
            lambda: f"t = Squeeze({rng.choice(_SIZE_NAMES)}, c0)  "
            f"u = Range({constant(0)}, t, {constant(1)})  k = Cast <to = 1> (u)  r = Add({a}, k)",
            lambda: f"r = Add({a}, {constant(floats(*shape[axis:]))})",
            lambda: f"r = Transpose <perm = {order}> ({a})",
            lambda: f"r = Flatten <axis = {rng.randint(0, rank)}> ({a})",
            lambda: f"r = Unsqueeze({a}, c{rng.randint(0, min(rank, 4))})",
            lambda: f"r = Squeeze({a}{rng.choice(['', f', c{min(axis, 4)}'])})",
            lambda: f"r = Softmax <axis = {axis}> ({a})",
            lambda: f"r = LpNormalization <axis = {axis}> ({a})",
            lambda: f"r = CumSum({a}, {constant(axis)})",
            lambda: f"r = ReduceSum <keepdims = {rng.randint(0, 1)}> ({a}, {constant([axis])})",
            lambda: f"r = Concat <axis = {axis}> ({a}, {b})",
            lambda: f"r, k = Split <axis = {axis}, num_outputs = 2> ({a})",
            lambda: f"r = Slice({a}, c{rng.randint(0, 1)}, "
            f"{rng.choice([*_SIZE_NAMES, 'far', 'm1'])}, {constant([axis])})",
            lambda: f"r = Slice({a}, m1, {constant([-(2**62)])}, {constant([axis])}, m1)",
            lambda: f"r = Gather <axis = {axis}> ({a}, {rng.choice(['c0', 'm1'])})",
            lambda: f"r = Pad({a}, {constant([rng.randint(-1, 1) for _ in range(2 * rank)])})",
            lambda: f"r, k = TopK <axis = {axis}> ({a}, {rng.choice(_SIZE_NAMES)})",
            lambda: f"r = Trilu({a})",
            lambda: f"r = MatMul({a}, {b})",
            lambda: f"r = MatMul({a}, {constant(floats(shape[-1], 2))})",
            lambda: f"r = Gemm <transA = {rng.randint(0, 1)}, transB = {rng.randint(0, 1)}> "
            f"({a}, {b})",
            lambda: f'r = Einsum <equation = "{rng.choice(_EQUATIONS)}"> ({a}, {b})',
            lambda: f"r = LayerNormalization <axis = {axis}> ({a}, {constant(floats(1))})",
            lambda: f'r = Resize <mode = "{rng.choice(["nearest", "linear"])}"> '
            f"({a}, , {constant(np.float32([*ones[:axis], 2, *ones[axis + 1:]]))})",
            lambda: f"r = Conv <pads = [1, 1]> "
            f"({a}, {constant(floats(2, shape[min(1, axis)], 3))})",
            lambda: f"r = AveragePool <kernel_shape = [2], ceil_mode = 1, strides = [2]> ({a})",
            lambda: f"r = GlobalAveragePool({a})",
            lambda: f"r = RNN <hidden_size = 2> "
            f"({a}, {constant(floats(1, 2, shape[-1]))}, {constant(floats(1, 2, 2))})",
        ])()  # fmt: skip

    def grow(self):
        """Add a random node, if the graph still runs."""
        name = f"n{len(self.lines)}"
        lines = _LOCAL.sub(lambda found: name + found[0], self.candidate())
        try:
            model = self.model(self.inputs, lines, f"y = Identity({name}r)")
            result = oracle(model, self.feeds)["y"]
        except Exception:  # the engine's exceptions share no narrower base
            return
        if 0 < result.size <= 256 and 0 < result.ndim <= 4:
            self.lines.append(lines)
            self.shapes[f"{name}r"] = result.shape

    def grown(self):
        """Add a few nodes, and give the last one's result."""
        length = self.rng.randint(1, 5)
        while len(self.lines) < length:
            self.grow()
        return [*self.shapes][-1]


_EQUATIONS = ["ij,ij->ij", "ij,ik->ijk", "ij,kj->ik", "ij,ij->j", "...j,...j->...", "ij,ji->i"]
_LOCAL = re.compile(r"\b[rtku]\b")  # names that each node has for itself
FREE = "float[N, S] x, float[N, 1] e"


def random_graph(seed, inputs=FREE):
    """It takes `x` and `e`, and its output has a first axis as long as theirs."""
    builder = _Builder(seed)
    return builder.model(inputs, f"y = Reshape({builder.grown()}, by_row)")


def random_graph_on_any_axes(seed):
    """Its inputs and its output have their rows anywhere. Some have no names for their dims."""
    rng = random.Random(-seed)
    x = rng.choice(["NS", "SN", "SN", "SN2", "2NS", "1NS", "S2N", "NS2", "2SN2"])
    builder = _Builder(seed, x, rng.choice(["N1", "1N", "1N1", "2N2", "N", "SN"]))
    last, inputs = builder.grown(), builder.inputs
    sizes = rng.choice(["m1, rows", "rows, m1", "c1, rows, m1"])
    ending = rng.choice([
        *[f"y = Identity({last})"] * 3,
        f"y = Transpose({last})",
        f"sizes = Concat <axis = 0> ({sizes})  y = Reshape({last}, sizes)",
    ])  # fmt: skip
    return builder.model(rng.choice([inputs, re.sub("[NS]", "?", inputs)]), ending)
