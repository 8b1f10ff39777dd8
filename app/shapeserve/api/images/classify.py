"""Photos at `POST /models/{id}/classify`, for their labels."""

import re

import numpy as np

from shapeserve.api.core.labels import USUAL_TOP, labelled
from shapeserve.api.core.replies import Reply, json_reply
from shapeserve.api.images.bodies import PhotoFile
from shapeserve.api.images.call import ImageCall
from shapeserve.errors import EngineFailed, InvalidRequest, quote
from shapeserve.serving.servable import Servable
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors

# For OpenAPI.
PHOTO_PARAMETERS = [
    {"name": name, "in": "query", "description": f"For photos: {text}", "schema": {"type": kind}}
    for name, kind, text in (
        ("top", "string", "how many labels to give for each, or `all`."),
        ("raw_scores", "boolean", "give the model's own scores."),
        ("version", "string", "which version answers."),
    )
]


class ImageClassifyCall(ImageCall):
    keys = ("top", "raw_scores", "version", "model")

    def decode(self, servable: Servable) -> list[PhotoFile]:
        if (classifier := self.described.classifier) is None:
            why = self.described.why_no_labels
            raise InvalidRequest(f"model {servable.id!r} cannot classify: {why}")
        top = self._option("top", str(USUAL_TOP), r"all|[1-9]\d{0,9}", "a number from 1, or 'all'")
        is_raw = self._option("raw_scores", "false", "true|false|1|0", "true or false")
        self._classifier, self.outputs = classifier, [classifier.output]
        self._top, self._is_raw = None if top == "all" else int(top), is_raw in ("true", "1")
        return super().decode(servable)

    def _option(self, key: str, default: str, pattern: str, expected: str) -> str:
        given = self.options.get(key, [default])[-1]
        if not re.fullmatch(pattern, given.lower(), re.ASCII):
            raise InvalidRequest(f"{key} must be {expected}, got {quote(given)}")
        return given.lower()

    async def preprocess(self, files: list[PhotoFile]) -> Tensors:
        self._count = len(files)
        return await super().preprocess(files)

    async def postprocess(self, results: Tensors) -> Array:
        rows = self._classifier.rows(results[self._classifier.output], self._count)
        if not (is_finite := np.isfinite(rows).all(1)).all():
            at = int(is_finite.argmin())
            raise EngineFailed(f"the model gave NaN or infinity for photo {at}", item=at)
        return rows

    def encode(self, servable: Servable, results: Array) -> Reply:
        activation = "none" if self._is_raw else self._classifier.activation
        labels = labelled(results, self._classifier.labels, activation, self._top)
        return json_reply({"model": servable.id, "version": servable.version, "results": labels})
