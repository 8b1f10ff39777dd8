"""Triton's classification extension: an output's best classes, as `value:index[:label]`."""

import math

import numpy as np

from shapeserve.errors import InvalidRequest, InvalidSettings
from shapeserve.serving.servable import Servable
from shapeserve.tensors.dtypes import STRING, Array, widen
from shapeserve.tensors.signature import TensorSpec
from shapeserve.wire.limits import Limits


def classify(scores: Array, count: int, name: str, servable: Servable, limits: Limits) -> Array:
    """`[batch, count]`, or `[count]` for a model without a batch axis. Other axes are flattened."""
    spec = servable.signature.outputs[name]
    if spec.dtype.kind not in ("int", "float"):
        raise InvalidRequest(f"output {name!r} is {spec.dtype}, which has no classes", tensor=name)
    batch = scores.shape[:1] if _has_batch_axis(spec, servable) else ()
    classes = math.prod(scores.shape[len(batch) :])
    shape = (*batch, min(count, classes))
    limits.check_tensor(name, shape, STRING)
    rows = widen(scores).reshape(math.prod(batch), classes)
    indexes = _highest_first(rows)[:, :count]
    values = np.take_along_axis(rows, indexes, 1)
    labels = servable.labels.get(name, ())
    is_free = -1 in (spec.shape.sizes or (-1, -1))[len(batch) :]  # or the load has checked it
    if labels and is_free and len(labels) not in (classes, *scores.shape[len(batch) :]):
        raise InvalidSettings(
            f"output {name!r} has {len(labels)} labels, but {classes} classes at these inputs",
            hint="give one label for each class, in order and with no heading",
            tensor=name,
        )
    pattern = "{:f}:{}" if spec.dtype.kind == "float" else "{}:{}"
    texts = [
        pattern.format(value, index) + (f":{labels[index]}" if index < len(labels) else "")
        for value, index in zip(values.ravel().tolist(), indexes.ravel().tolist(), strict=True)
    ]
    return np.array(texts, object).reshape(shape)


def _has_batch_axis(spec: TensorSpec, servable: Servable) -> bool:
    """As Triton would see it. That does not depend on whether we find it safe to merge requests."""
    if servable.settings.has_batch_axis is not None:
        return servable.settings.has_batch_axis
    return (spec.shape.rank or 0) > 1 and spec.shape[0] < 0


def _highest_first(rows: Array) -> Array:
    """Equal values keep their order, and NaN comes last."""
    return np.argsort(-rows if rows.dtype.kind == "f" else ~rows, axis=1, kind="stable")
