"""The allow-list: for each operator, when it treats every row by itself.

The walk demands that each result has exactly one axis that grows with the batch, as long as the
one that went in. That alone stops reductions, contractions and joins along the batch. The rules
here stop the operators that keep the axis and still mix along it.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import onnx

from shapeserve.graph.rows.facts import Visit
from shapeserve.graph.traverse import STANDARD_DOMAINS

_ANY = range(1 << 31)
_ALONG = "works along the batch axis"


def _always(visit: Visit) -> None:
    """The walk's own demand is enough."""


class Rule(NamedTuple):
    check: Callable[[Visit], None] = _always
    data: Collection[int] = (0,)  # the inputs that may hold rows
    size: Collection[int] = ()  # the inputs that may hold the batch size


def _avoid(visit: Visit, axes: Iterable[int]) -> None:
    for position, rows in visit.rows.items():
        rank = len(visit.shape(position))
        if rows.axis in {axis % rank for axis in axes}:
            raise visit.refuse(_ALONG)


def _along_axis(default: int) -> Callable[[Visit], None]:
    return lambda visit: _avoid(visit, [visit.attribute("axis", default)])


def _from_axis(visit: Visit, default: int = -1) -> None:
    rank = len(visit.shape(0))
    _avoid(visit, range(visit.attribute("axis", default) % rank, rank))


def _leading(visit: Visit) -> None:
    """For operators whose first axis is the batch by definition."""
    if any(rows.axis or len(visit.shape(at)) < 2 for at, rows in visit.rows.items()):
        raise visit.refuse(_ALONG)


def _softmax(visit: Visit) -> None:
    if visit.opset >= 13:
        _along_axis(-1)(visit)
    else:
        _from_axis(visit, 1)


def _one_output(visit: Visit) -> None:
    # MaxPool's indices count across rows; BatchNorm's other outputs mean training.
    if any(visit.node.output[1:]) or visit.attribute("training_mode", 0):
        raise visit.refuse("computes across the whole batch")
    _leading(visit)


def _slice(visit: Visit) -> None:
    _avoid(visit, visit.argument(3, "axes") or range(len(visit.argument(1, "starts"))))


def _pad(visit: Visit) -> None:
    pads = visit.argument(1, "pads") or visit.attribute("paddings", [])
    axes = visit.argument(3, "axes") or range(len(pads) // 2)
    _avoid(visit, [axis for i, axis in enumerate(axes) if pads[i] or pads[i + len(axes)]])


def _resize(visit: Visit) -> None:
    if visit.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize":
        raise visit.refuse("may crop the batch axis")
    if visit.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise visit.refuse("may scale the batch axis")
    scales = visit.argument(1 if visit.opset < 11 else 2, "scales") or []
    axes = visit.attribute("axes", range(len(scales)))
    _avoid(visit, [axis for axis, scale in zip(axes, scales, strict=False) if scale != 1])
    if not scales and 3 not in visit.sized:
        _avoid(visit, visit.attribute("axes", range(len(visit.shape(0)))))


def _gather(visit: Visit) -> None:
    if 0 in visit.rows:
        _along_axis(0)(visit)


def _gather_elements(visit: Visit) -> None:
    # Against constant data, a row's position would choose what it reads.
    if len(visit.rows) != 2 or visit.rows[0].axis != visit.rows[1].axis:
        raise visit.refuse("reads by position along the batch axis")
    _along_axis(0)(visit)


def _gather_nd(visit: Visit) -> None:
    if 0 in visit.rows or visit.attribute("batch_dims"):
        raise visit.refuse("may read from another row")


def _normalise_text(visit: Visit) -> None:
    if visit.attribute("stopwords"):
        raise visit.refuse("drops any row that is a stop word")


def _tokenise(visit: Visit) -> None:
    # With several texts in a row, the padding would stand between their words.
    if len(visit.shape(0)) != 1:
        raise visit.refuse("pads each text to the longest in the batch")


def _squeeze(visit: Visit) -> None:
    if not visit.argument(1, "axes"):
        raise visit.refuse("names no axes, so it would drop a batch of one")


def _einsum(visit: Visit) -> None:
    equation = visit.attribute("equation").decode().replace(" ", "")
    terms, _, result = equation.partition("->")
    if "." in equation:
        raise visit.refuse("uses an ellipsis, which is not analysed")
    letters = {terms.split(",")[at][rows.axis] for at, rows in visit.rows.items()}
    if len(letters) != 1 or letters.pop() not in result:
        raise visit.refuse(_ALONG)


def _recurrent(visit: Visit) -> None:
    batch_axis = 0 if visit.attribute("layout", 0) else 1
    if any(rows.axis != (0 if at == 4 else batch_axis) for at, rows in visit.rows.items()):
        raise visit.refuse("reads the batch axis as time")


def _pick_features(visit: Visit) -> None:
    if 0 in visit.rows:
        _avoid(visit, [-1])


def _rules(names: str, rule: Rule, domain: str = "") -> dict[tuple[str, str], Rule]:
    return {(domain, name): rule for name in names.split()}


_ML, _MICROSOFT = "ai.onnx.ml", "com.microsoft"

_RULES = {
    **_rules(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
        HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
        Mod Mul Neg Not Or Pow PRelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign
        Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where
        Xor Gemm MatMul CastLike""",
        Rule(data=_ANY),
    ),
    **_rules(
        """ArgMax ArgMin Clip DequantizeLinear Dropout Flatten OneHot QuantizeLinear ReduceL1
        ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Transpose Unsqueeze""",
        Rule(),
    ),
    **_rules(
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN QLinearConv SpaceToDepth
        TfIdfVectorizer""",
        Rule(_leading),
    ),
    **_rules("BatchNormalization MaxPool", Rule(_one_output)),
    **_rules("Hardmax LogSoftmax Softmax", Rule(_softmax)),
    **_rules("LayerNormalization RMSNormalization SimplifiedLayerNormalization", Rule(_from_axis)),
    **_rules("LpNormalization TopK", Rule(_along_axis(-1))),
    **_rules("GRU LSTM RNN", Rule(_recurrent, data=(0, 4, 5, 6))),
    **_rules("Resize Upsample", Rule(_resize, size=(3,))),
    **_rules("Expand Reshape Tile", Rule(size=(1,))),
    ("", "Concat"): Rule(_along_axis(1), data=_ANY),
    ("", "ConstantOfShape"): Rule(size=(0,)),
    ("", "CumSum"): Rule(lambda visit: _avoid(visit, visit.argument(1, "axis"))),
    ("", "Einsum"): Rule(_einsum, data=_ANY),
    ("", "Gather"): Rule(_gather, data=(0, 1)),
    ("", "GatherElements"): Rule(_gather_elements, data=(0, 1)),
    ("", "GatherND"): Rule(_gather_nd, data=(0, 1)),
    ("", "GridSample"): Rule(_leading, data=(0, 1)),
    ("", "MatMulInteger"): Rule(data=(0, 1)),
    ("", "Pad"): Rule(_pad),
    ("", "QLinearMatMul"): Rule(data=(0, 3)),
    ("", "Range"): Rule(data=(), size=(1,)),
    ("", "Slice"): Rule(_slice),
    ("", "Split"): Rule(_along_axis(0)),
    ("", "Squeeze"): Rule(_squeeze),
    ("", "StringNormalizer"): Rule(_normalise_text),
    ("", "Trilu"): Rule(lambda visit: _avoid(visit, [-2, -1])),
    **_rules("Binarizer CategoryMapper LabelEncoder OneHotEncoder", Rule(), _ML),
    **_rules(
        """FeatureVectorizer Imputer LinearClassifier LinearRegressor Normalizer Scaler
        SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
        Rule(_leading, data=_ANY),
        _ML,
    ),
    (_ML, "ArrayFeatureExtractor"): Rule(_pick_features, data=(0, 1)),
    **_rules("BiasGelu FastGelu Gelu QuickGelu", Rule(), _MICROSOFT),
    **_rules("FusedGemm FusedMatMul", Rule(data=_ANY), _MICROSOFT),
    **_rules("CDist MatMulNBits", Rule(_leading), _MICROSOFT),
    (_MICROSOFT, "SkipLayerNormalization"): Rule(_leading, data=(0, 1)),
    (_MICROSOFT, "Tokenizer"): Rule(_tokenise),
}

# Operators that lay one input's elements out anew, and which input that is.
REGROUPING = {"Flatten": 0, "Reshape": 0, "ArrayFeatureExtractor": 1}

# The inputs whose constant values the rules read.
ARGUMENTS = {
    "CumSum": (1,),
    "Dropout": (2,),
    "Pad": (1, 3),
    "Resize": (1, 2),
    "Slice": (1, 3),
    "Squeeze": (1,),
    "Upsample": (1,),
}

RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def rule_of(node: onnx.NodeProto) -> Rule | None:
    return _RULES.get(("" if node.domain in STANDARD_DOMAINS else node.domain, node.op_type))
