"""`POST /models/{id}/classify`: labels for texts."""

from collections.abc import Sequence
from typing import Any

from shapeserve.api.core.labels import USUAL_TOP, labelled
from shapeserve.api.text.call import Count, TextCall, TextRequest, as_texts
from shapeserve.tasks.text.tokenizer import Text
from shapeserve.tensors.dtypes import Array


class ClassifyRequest(TextRequest):
    inputs: Any
    """A text, or a list of texts and of pairs of texts."""
    top: Count | None = USUAL_TOP
    """How many labels to give for each; null gives all."""
    raw_scores: bool = False
    """Give the model's own scores, without the softmax or the sigmoid."""


class ClassifyCall(TextCall[ClassifyRequest]):
    """Label texts. Each gets a list of labels with their scores, best first."""

    schema, task, field = ClassifyRequest, "classify", "inputs"

    def read_texts(self) -> Sequence[Text]:
        return as_texts(self.body.inputs, self.field, pairs=True)

    def document(self, rows: Array) -> Any:
        described = self.served.description
        activation = "none" if self.body.raw_scores else described.activation
        results = labelled(rows, described.labels, activation, self.body.top)
        return {"model": self.served.id, "version": self.served.version, "results": results}
