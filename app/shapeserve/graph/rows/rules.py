"""The operators that may be batched, each with the check that it keeps rows separate.

`walk` requires that each result has the batch in exactly one axis, as long as the input's. That
alone rejects broadcasts and contractions that pair one row with another. The checks here reject
the operators that keep the axis but still mix values along it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from shapeserve.graph.symbolic import Size, Step
from shapeserve.graph.symbolic.layout import pad_widths, slice_bounds, sliced_axes
from shapeserve.graph.symbolic.shape_rules import (
    BROADCASTING,
    REDUCING,
    UNARY,
    einsum_letters,
    reduced_axes,
)
from shapeserve.graph.symbolic.sizes import product
from shapeserve.graph.symbolic.windows import resize_arguments

_ANY = range(1 << 31)
_TENSORFLOW_NEAREST = ("tf_half_pixel_for_nn", "floor")


class RowsMayMix(Exception):
    """The proof failed. The message says why."""


class RowsMix(RowsMayMix):
    """Rows do mix, whereas the base class may only mean that the analysis cannot tell."""


class Rows(NamedTuple):
    """Where a tensor holds its rows: position `i` along `axis` is in row `(i // run) % batch`.

    A row's positions, taken in order, hold what the tensor holds when that row runs alone.
    """

    axis: int
    run: Size


@dataclass(frozen=True, slots=True)
class NodeContext:
    step: Step
    rows: dict[int, Rows]  # the inputs that hold rows, by input position

    def refuse(self, why: str) -> RowsMayMix:
        return RowsMayMix(f"{self.step.node} {why}")

    def mixes(self, how: str) -> RowsMix:
        return RowsMix(f"{self.step.node} {how}")

    def avoid(self, axes: Iterable[int]) -> None:
        """Raise if the batch is on one of these input axes, which the node works along."""
        for position, rows in self.rows.items():
            every = range(len(self.step.shape(position)))
            if rows.axis in {every[axis] for axis in axes}:
                raise self.mixes("works along the batch axis")


def _no_check(ctx: NodeContext) -> None:
    """The check on result shapes in `walk` is enough."""


class Rule(NamedTuple):
    check: Callable[[NodeContext], None] = _no_check
    data: Collection[int] = (0,)  # the inputs that may hold rows
    size: Collection[int] = ()  # the inputs that may hold the batch size


def _along_axis(default: int, ctx: NodeContext) -> None:
    ctx.avoid([ctx.step.attribute("axis", default)])


def _from_axis(ctx: NodeContext, default: int = -1) -> None:
    ctx.avoid(range(ctx.step.axis(default), len(ctx.step.shape())))


def _leading(ctx: NodeContext) -> None:
    """For operators whose first axis is the batch by definition."""
    if any(rows.axis or len(ctx.step.shape(at)) < 2 for at, rows in ctx.rows.items()):
        raise ctx.mixes("works along the batch axis")


def _softmax(ctx: NodeContext) -> None:
    if ctx.step.opset >= 13:
        _along_axis(-1, ctx)
    else:
        _from_axis(ctx, 1)


def _one_output(ctx: NodeContext) -> None:
    # MaxPool's indices count across rows; BatchNorm's other outputs mean training.
    if any(ctx.step.node.outputs[1:]) or ctx.step.attribute("training_mode", 0):
        raise ctx.mixes("computes across the whole batch")
    _leading(ctx)


def _slice(ctx: NodeContext) -> None:
    step, axis = ctx.step, ctx.rows[0].axis
    if axis in sliced_axes(step) and not all(
        bounds.keeps_all(step.shape()[axis]) for bounds in slice_bounds(step) if bounds.axis == axis
    ):
        ctx.avoid([axis])


def _pad(ctx: NodeContext) -> None:
    ctx.avoid([axis for axis, widths in pad_widths(ctx.step).items() if widths != (0, 0)])


def _resize(ctx: NodeContext) -> None:
    step, axis = ctx.step, ctx.rows[0].axis
    mode = step.attribute("coordinate_transformation_mode", "")
    if mode.startswith("tf_") and (mode, step.attribute("nearest_mode")) != _TENSORFLOW_NEAREST:
        raise ctx.refuse("may shift or crop the batch axis")
    # Below rank 4 the kernel blends along every axis. A neighbour weighs 0, but 0 * NaN is NaN.
    if step.attribute("mode", "nearest") != "nearest" and (axis or len(step.shape()) < 4):
        raise ctx.refuse("blends each row with the next, so a NaN would spread")
    axes, scales, sizes = resize_arguments(step)
    ctx.avoid([at for at, scale in zip(axes, scales, strict=False) if scale != 1])
    ctx.avoid([at for at, size in zip(axes, sizes, strict=False) if size != step.shape()[at]])


def _gather(ctx: NodeContext) -> None:
    if 0 in ctx.rows:
        _along_axis(0, NodeContext(ctx.step, {0: ctx.rows[0]}))


def _gather_elements(ctx: NodeContext) -> None:
    # With constant data, a row's position in the batch would choose what it reads.
    if len(ctx.rows) != 2 or ctx.rows[0].axis != ctx.rows[1].axis:
        raise ctx.refuse("reads by position along the batch axis")
    _along_axis(0, ctx)


def _gather_nd(ctx: NodeContext) -> None:
    if 0 in ctx.rows and ctx.rows[0].axis >= ctx.step.attribute("batch_dims", 0):
        raise ctx.refuse("may read from another row")


def _quantise(ctx: NodeContext) -> None:
    if ctx.step.attribute("block_size") or product(ctx.step.shape(1)) != 1:
        every = range(len(ctx.step.shape()))
        ctx.avoid(every if ctx.step.attribute("block_size") else [ctx.step.axis(1)])


def _integer_product(scales: Iterable[int], ctx: NodeContext) -> None:
    is_by_position = (product(ctx.step.shape(at)) != 1 for at in scales if ctx.step.has(at))
    if ctx.rows.keys() != {0} or any(is_by_position):
        raise ctx.refuse("may scale each row by its position")


def _normalise_text(ctx: NodeContext) -> None:
    if ctx.step.attribute("stopwords"):
        raise ctx.refuse("drops any row that is a stop word")
    if len(ctx.step.shape()) != 1:
        raise ctx.refuse("takes only one row of texts")


def _tokenise(ctx: NodeContext) -> None:
    # With several texts in a row, the padding would stand between their words.
    if ctx.step.shape()[1:] not in ((), (1,)):
        raise ctx.refuse("pads each text to the longest in the batch")


def _squeeze(ctx: NodeContext) -> None:
    if not ctx.step.argument(1, "axes"):
        raise ctx.refuse("names no axes, so it would drop a batch of one")


def _einsum(ctx: NodeContext) -> None:
    terms, result = einsum_letters(ctx.step)
    letters = {terms[at][rows.axis] for at, rows in ctx.rows.items()}
    letter = letters.pop()
    if letters or letter not in result or any(term.count(letter) > 1 for term in terms):
        raise ctx.mixes("works along the batch axis")


def _recurrent(ctx: NodeContext) -> None:
    if any(rows.axis != (0 if at == 4 else 1) for at, rows in ctx.rows.items()):
        raise ctx.mixes("reads the batch axis as time")


def _attention(ctx: NodeContext) -> None:
    if any(len(ctx.step.shape(at)) != 4 for at in ctx.rows):
        raise ctx.refuse("has a layout that is not analysed")
    _leading(ctx)


def _pick_features(ctx: NodeContext) -> None:
    if 0 in ctx.rows:
        NodeContext(ctx.step, {0: ctx.rows[0]}).avoid([-1])
    elif product(ctx.step.shape()[:-1]) != 1:  # then the result is no reshape of the indices
        raise ctx.refuse("picks from several tables for each row")


def _each(names: str, rule: Rule, domain: str = "") -> dict[str, Rule]:
    return {domain + name: rule for name in names.split()}


RULES = {
    **_each(f"{UNARY} Dropout Flatten OneHot Transpose Unsqueeze ai.onnx.ml.OneHotEncoder", Rule()),
    **_each(f"{BROADCASTING} Gemm MatMul", Rule(data=_ANY)),
    **_each(REDUCING, Rule(lambda ctx: ctx.avoid(reduced_axes(ctx.step)))),
    **_each(
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN QLinearConv SpaceToDepth
        STFT TfIdfVectorizer""",
        Rule(_leading),
    ),
    **_each("BatchNormalization MaxPool", Rule(_one_output)),
    **_each("DequantizeLinear QuantizeLinear", Rule(_quantise)),
    **_each("Hardmax LogSoftmax Softmax", Rule(_softmax)),
    **_each("LayerNormalization RMSNormalization SimplifiedLayerNormalization", Rule(_from_axis)),
    **_each("LpNormalization TopK", Rule(partial(_along_axis, -1))),
    **_each("GRU LSTM RNN", Rule(_recurrent, data=(0, 4, 5, 6))),
    **_each("Resize Upsample", Rule(_resize, size=(3,))),
    **_each("Expand Reshape Tile", Rule(size=(1,))),
    "Attention": Rule(_attention, data=range(4)),
    "CastLike": Rule(data=(0, 1)),
    "Concat": Rule(partial(_along_axis, 1), data=_ANY),
    "ConstantOfShape": Rule(data=(), size=(0,)),
    "CumSum": Rule(lambda ctx: ctx.avoid(ctx.step.argument(1, "axis"))),
    "Einsum": Rule(_einsum, data=_ANY),
    "Gather": Rule(_gather, data=(0, 1)),
    "GatherElements": Rule(_gather_elements, data=(0, 1)),
    "GatherND": Rule(_gather_nd, data=(0, 1)),
    "GridSample": Rule(_leading, data=(0, 1)),
    "MatMulInteger": Rule(partial(_integer_product, [2]), data=(0, 1)),
    "Pad": Rule(_pad),
    "QLinearMatMul": Rule(partial(_integer_product, [1, 2, 6, 7]), data=(0, 3)),
    "Range": Rule(data=(), size=(1,)),
    "Slice": Rule(_slice, size=(2,)),
    "Split": Rule(partial(_along_axis, 0)),
    "Squeeze": Rule(_squeeze),
    "StringNormalizer": Rule(_normalise_text),
    "Trilu": Rule(lambda ctx: ctx.avoid([-2, -1])),
    **_each(
        """FeatureVectorizer Imputer LinearClassifier LinearRegressor Normalizer Scaler
        SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
        Rule(_leading, data=_ANY),
        "ai.onnx.ml.",
    ),
    "ai.onnx.ml.ArrayFeatureExtractor": Rule(_pick_features, data=(0, 1)),
    **_each("FusedGemm FusedMatMul", Rule(data=_ANY), "com.microsoft."),
    **_each("CDist FusedConv MatMulNBits", Rule(_leading), "com.microsoft."),
    **_each(
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        Rule(_leading, data=(0, 1)),
        "com.microsoft.",
    ),
    "com.microsoft.Tokenizer": Rule(_tokenise),
}

# Operators that reshape one input's elements, and which input that is.
REGROUPING = {"Flatten": 0, "Reshape": 0, "ai.onnx.ml.ArrayFeatureExtractor": 1}
