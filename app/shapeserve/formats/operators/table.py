"""Every supported operator: its inputs in prototype order, and the rule that writes it in ONNX."""

from functools import partial

from shapeserve.formats.operators.call import Prototype, Rule
from shapeserve.formats.operators.rules import elementwise, layers, layout, reductions, windows

_SAME_NAME = "Abs Neg Sqrt Reciprocal Sign Erf Sin Cos Sigmoid Tanh Softplus Shape Size"
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")

_RULES: dict[str, tuple[str, Rule]] = {
    "Add": ("x1 x2", elementwise.binary("Add")),
    "AddV2": ("x1 x2", elementwise.binary("Add")),
    "Sub": ("x1 x2", elementwise.binary("Sub")),
    "Mul": ("x1 x2", elementwise.binary("Mul")),
    "Pow": ("x1 x2", partial(elementwise.arithmetic, elementwise.power)),
    "Maximum": ("x1 x2", elementwise.binary("Max")),
    "Minimum": ("x1 x2", elementwise.binary("Min")),
    "Div": ("x1 x2", partial(elementwise.arithmetic, elementwise.divide)),
    "RealDiv": ("x1 x2", partial(elementwise.arithmetic, elementwise.divide)),
    "FloorDiv": ("x1 x2", partial(elementwise.arithmetic, elementwise.floor_divide)),
    "Mod": ("x1 x2", partial(elementwise.arithmetic, elementwise.remainder)),
    "FloorMod": ("x1 x2", partial(elementwise.arithmetic, elementwise.floor_remainder)),
    "AddN": ("x*", elementwise.add_n),
    **{name: ("x", elementwise.direct(name, "x")) for name in _SAME_NAME.split()},
    "Floor": ("x", partial(elementwise.whole, "Floor")),
    "Ceil": ("x", partial(elementwise.whole, "Ceil")),
    "Round": ("x", elementwise.round_),
    "Square": ("x", elementwise.square),
    "Rsqrt": ("x", elementwise.rsqrt),
    "Exp": ("x", elementwise.exp),
    "Log": ("x", elementwise.log),
    "Relu": ("x", elementwise.relu),
    "Relu6": ("x", elementwise.relu6),
    "LeakyRelu": ("x", elementwise.leaky_relu),
    # Ascend defines Gelu by the tanh formula; only GeluV2 has the exact one.
    "Gelu": ("x", elementwise.direct("Gelu", "x", approximate="tanh")),
    "GeluV2": ("x", elementwise.gelu_v2),
    "ClipByValue": ("x clip_value_min clip_value_max", elementwise.clip),
    "Equal": ("x1 x2", elementwise.direct("Equal", "x1", "x2")),
    "NotEqual": ("x1 x2", elementwise.not_equal),
    "Less": ("x1 x2", elementwise.direct("Less", "x1", "x2")),
    "LessEqual": ("x1 x2", elementwise.direct("LessOrEqual", "x1", "x2")),
    "Greater": ("x1 x2", elementwise.direct("Greater", "x1", "x2")),
    "GreaterEqual": ("x1 x2", elementwise.direct("GreaterOrEqual", "x1", "x2")),
    "LogicalAnd": ("x1 x2", elementwise.logical("And", "x1", "x2")),
    "LogicalOr": ("x1 x2", elementwise.logical("Or", "x1", "x2")),
    "LogicalNot": ("x", elementwise.logical("Not", "x")),
    "Select": ("condition x1 x2", elementwise.select),
    "SelectV2": ("condition then else", elementwise.select_v2),
    "Cast": ("x", elementwise.cast),
    **{name: ("x axes", partial(reductions.reduction, name)) for name in _REDUCTIONS},
    "Cumsum": ("x axis", reductions.cumsum),
    "ArgMaxV2": ("x dimension", partial(reductions.arg_extreme, "Max")),
    "ArgMin": ("x dimension", partial(reductions.arg_extreme, "Min")),
    "ArgMaxWithValue": ("x", partial(reductions.arg_extreme_with_value, "Max")),
    "ArgMinWithValue": ("x", partial(reductions.arg_extreme_with_value, "Min")),
    "TopK": ("x k", reductions.top_k),
    "TopKV2": ("x k", reductions.top_k),
    "Unique": ("x", reductions.unique),
    "Where": ("x", reductions.where),
    "NonZero": ("x", reductions.non_zero),
    "MatMul": ("x1 x2 bias?", partial(layers.matmul, "transpose")),
    "MatMulV2": ("x1 x2 bias? offset_w?", partial(layers.matmul, "transpose")),
    "BatchMatMul": ("x1 x2", partial(layers.matmul, "adj")),
    "BatchMatMulV2": ("x1 x2 bias? offset_w?", partial(layers.matmul, "adj")),
    "GEMM": ("a b c alpha beta", layers.gemm),
    "BiasAdd": ("x bias", layers.bias_add),
    "SoftmaxV2": ("x", partial(layers.softmax, "Softmax")),
    "LogSoftmaxV2": ("x", partial(layers.softmax, "LogSoftmax")),
    "LayerNorm": ("x gamma beta", layers.layer_norm),
    "Conv2D": ("x filter bias? offset_w?", windows.conv2d),
    "MaxPool": ("x", partial(windows.pool, "MaxPool")),
    "AvgPool": ("x", partial(windows.pool, "AveragePool")),
    "Reshape": ("x shape", layout.reshape),
    "Transpose": ("x perm", layout.transpose),
    "ExpandDims": ("x axis", layout.expand_dims),
    "Unsqueeze": ("x", layout.unsqueeze),
    "Squeeze": ("x", layout.squeeze),
    "Flatten": ("x", layout.flatten),
    "Concat": ("concat_dim x*", layout.concat),
    "ConcatV2": ("x* concat_dim", layout.concat),
    "Pack": ("x*", layout.pack),
    "Split": ("split_dim x", layout.split),
    "Tile": ("x multiples", layout.tile),
    "BroadcastTo": ("x shape", layout.broadcast_to),
    "Pad": ("x paddings", layout.pad),
    "Fill": ("dims value", layout.fill),
    "Range": ("start limit delta", layout.range_),
    "RangeD": ("x", layout.range_d),
    "Slice": ("x offsets size", layout.slice_),
    "StridedSlice": ("x begin end strides", layout.strided_slice),
    "Gather": ("x indices", layout.gather),
    "GatherV2": ("x indices axis", layout.gather),
    "GatherNd": ("x indices", layout.gather_nd),
    "GatherElements": ("x index", layout.gather_elements),
    "OneHot": ("x depth on_value off_value", layout.one_hot),
}

# Each is another operator with these inputs moved to attributes of the same names.
_D_VARIANTS = {
    **{f"{name}D": (name, "axes") for name in _REDUCTIONS if name != "ReduceMean"},
    "CumsumD": ("Cumsum", "axis"),
    "ArgMaxD": ("ArgMaxV2", "dimension"),
    "ArgMinD": ("ArgMin", "dimension"),
    "TransposeD": ("Transpose", "perm"),
    "ConcatD": ("Concat", "concat_dim"),
    "ConcatV2D": ("ConcatV2", "concat_dim"),
    "SplitD": ("Split", "split_dim"),
    "TileD": ("Tile", "multiples"),
    "BroadcastToD": ("BroadcastTo", "shape"),
    "PadD": ("Pad", "paddings"),
    "FillD": ("Fill", "dims"),
    "SliceD": ("Slice", "offsets size"),
    "StridedSliceD": ("StridedSlice", "begin end strides"),
    "GatherV2D": ("GatherV2", "axis"),
    "OneHotD": ("OneHot", "depth"),
}


def _variant(base: str, moved: list[str]) -> Prototype:
    inputs, rule = _RULES[base]
    kept = [name for name in inputs.split() if name not in moved]
    return Prototype(" ".join(kept), rule, tuple(moved))


OPERATORS = {
    **{name: Prototype(inputs, rule) for name, (inputs, rule) in _RULES.items()},
    **{name: _variant(base, moved.split()) for name, (base, moved) in _D_VARIANTS.items()},
    # Unlike the other reductions, it reduces every axis when given none.
    "ReduceMeanD": Prototype(
        "x", partial(reductions.reduction, "ReduceMean", noop=False), ("axes",)
    ),
    # Its second input is a table that only the hardware needs.
    "TopKD": Prototype("x assist_seq?", reductions.top_k, ("k",)),
}
