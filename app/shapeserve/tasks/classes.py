"""A classifier's labels and scores, whatever it classifies."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict

from shapeserve.errors import InvalidSettings
from shapeserve.tasks.files import CONFIG_FILE
from shapeserve.tensors.dtypes import Array

Activation: TypeAlias = Literal["sigmoid", "softmax", "none"]


class ClassifierConfig(BaseModel):
    """What transformers' config.json says of any model."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # labels may be 0 and 1

    model_type: str = ""
    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None

    def labels(self) -> tuple[str, ...]:
        return in_order(self.id2label or {}, "id2label")


def in_order(labels: Mapping[int, str], key: str) -> tuple[str, ...]:
    if sorted(labels) != [*range(len(labels))]:
        raise InvalidSettings(f"{key} in {CONFIG_FILE} does not count from 0 without a gap")
    return tuple(labels[at] for at in range(len(labels)))


def one_label_each(labels: tuple[str, ...], width: int) -> tuple[str, ...]:
    """Classes with no names get those that transformers gives them."""
    if labels and len(labels) != width:
        raise InvalidSettings(f"the model gives {width} scores, but has {len(labels)} labels")
    return labels or tuple(f"LABEL_{at}" for at in range(width))


def usual_activation(problem_type: str | None, width: int) -> Activation:
    """As transformers' classification pipelines choose it."""
    if problem_type == "regression":
        return "none"
    return "sigmoid" if problem_type == "multi_label_classification" or width == 1 else "softmax"


def scores(logits: Array, activation: Activation) -> Array:
    """In float64, so that a sigmoid keeps large logits apart."""
    logits = logits.astype(np.float64)
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    if activation == "softmax":
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))
    return logits


def best_first(values: Array, count: int | None) -> list[int]:
    """Indices. Ties keep their order."""
    return list(np.argsort(-values, kind="stable")[:count].tolist())
