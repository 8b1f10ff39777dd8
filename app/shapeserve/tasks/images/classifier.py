"""Work out which output of an image model holds its classes, and how they become scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shapeserve.errors import EngineFailed, InvalidSettings, listing
from shapeserve.graph.symbolic import Tracer
from shapeserve.tasks.classes import (
    Activation,
    ClassifierConfig,
    one_label_each,
    usual_activation,
)
from shapeserve.tasks.images.timm_config import TimmConfig
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import TensorSpec

_KEEPING_VALUES = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_GIVING_PROBABILITIES = ("Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid")
_MAX_UNNAMED_CLASSES = 1 << 20


@dataclass(frozen=True)
class Classifier:
    output: str
    labels: tuple[str, ...]
    activation: Activation
    has_names: bool  # or its labels only number the classes

    def rows(self, output: Array, photos: int) -> Array:
        """An output whose width is free may turn out not to fit the labels."""
        if output.size != photos * len(self.labels):
            shape = list(output.shape)
            raise EngineFailed(f"the model has {len(self.labels)} labels, but gave {shape} scores")
        return output.reshape(photos, -1)


def find_classifier(
    outputs: Sequence[TensorSpec],
    tracer: Tracer,
    config: ClassifierConfig,
    timm: TimmConfig | None,
    own_labels: Mapping[str, tuple[str, ...]],
    activation: Activation | None,
) -> Classifier:
    """`outputs` are for one photo. Raises `InvalidSettings` with why there is none."""
    # Such as ViTForImageClassification and DeiTForImageClassificationWithTeacher.
    is_known = any("ForImageClassification" in name for name in config.architectures or ())
    is_known = is_known or bool(timm and timm.classes)
    if not (is_known or own_labels or activation):
        raise InvalidSettings(
            "nothing says that it is a classifier",
            hint="call /predict for its outputs, or set `labels` in the model's settings file",
        )
    output = _choose_output(outputs, own_labels)
    names = own_labels.get(output.name) or (timm and timm.class_names()) or config.labels()
    counted = (timm.classes if timm else None) or 0
    width = max(output.shape[1], 0) if output.shape else 0
    if output.name not in own_labels and width and counted not in (0, width):
        raise InvalidSettings(f"the model gives {width} scores, but num_classes is {counted}")
    width = width or len(names) or counted
    if not (names or 0 < width <= _MAX_UNNAMED_CLASSES):
        hint = "set `labels` in the model's settings file"
        raise InvalidSettings("nothing says how many classes it has", hint=hint)
    if activation is None and _gives_probabilities(tracer, output.name):
        activation = "none"
    if activation is None and not is_known:
        raise InvalidSettings(
            f"nothing says how output {output.name!r} becomes scores",
            hint='set `activation` in the model\'s settings file to "softmax", or to "sigmoid" if '
            'a photo may have several labels, or to "none"',
        )
    return Classifier(
        output.name,
        one_label_each(names, width),
        activation or usual_activation(config.problem_type, width),
        has_names=bool(names),
    )


def _choose_output(outputs: Sequence[TensorSpec], labelled: Mapping[str, object]) -> TensorSpec:
    rows = [spec for spec in outputs if _is_one_row(spec)]
    if labelled:
        rows = [spec for spec in rows if spec.name in labelled]
    chosen = [spec for spec in rows if spec.name == "logits"] or rows
    if not chosen:
        which = "output with labels" if labelled else "output"
        raise InvalidSettings(f"it has no {which} that is one row of floats for each photo")
    if len(chosen) > 1:
        raise InvalidSettings(
            f"any of {listing([spec.name for spec in chosen])} may hold its classes",
            hint="give `labels` for only one of them in the model's settings file",
        )
    return chosen[0]


def _is_one_row(spec: TensorSpec) -> bool:
    """Axes of one may follow, as after a global pooling."""
    sizes = (1, -1) if spec.shape.sizes is None else spec.shape.sizes
    is_row = len(sizes) > 1 and sizes[0] in (1, -1) and set(sizes[2:]) <= {1}
    return is_row and spec.kind == "tensor" and spec.dtype.kind == "float"


def _gives_probabilities(tracer: Tracer, output: str) -> bool:
    makers = {name: node for node in tracer.body.nodes for name in node.outputs}
    while (node := makers.pop(output, None)) and node.op_type in _KEEPING_VALUES:
        output = node.inputs[0]
    return node is not None and node.op_type in _GIVING_PROBABILITIES
