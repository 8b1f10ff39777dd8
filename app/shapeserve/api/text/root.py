"""`POST /`, where Hugging Face's InferenceClient sends every task when given a server's URL."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from shapeserve.api.core.labels import labelled
from shapeserve.api.text.call import Count, as_texts
from shapeserve.api.text.embed import EmbedCall, EmbedRequest
from shapeserve.errors import InvalidRequest
from shapeserve.tasks.classes import Activation
from shapeserve.tasks.text.tokenizer import Text
from shapeserve.tensors.dtypes import Array
from shapeserve.wire.json_reply import encode_data


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    top_k: Count | None = None
    function_to_apply: Activation | None = None


class RootRequest(EmbedRequest):
    inputs: Any
    """A text; a list of texts; or `source_sentence` and `sentences`, for their similarities."""
    parameters: _Parameters | None = None
    """Given, if only as {}, to classify."""


class RootCall(EmbedCall):
    """Embed, compare or classify texts, as Hugging Face's inference endpoints do."""

    schema = RootRequest
    body: RootRequest

    def read_texts(self) -> Sequence[Text]:
        if not isinstance(given := self.body.inputs, dict):
            self.task = "embed" if self.body.parameters is None else "classify"
            return super().read_texts()
        match given:
            case {"source_sentence": str(source), "sentences": [*others]} if others:
                return as_texts([source, *others], self.field)
        raise InvalidRequest("to compare texts, inputs needs a source_sentence and sentences")

    def document(self, rows: Array) -> Any:
        if isinstance(self.body.inputs, dict):
            vectors = self.vectors(rows, normalize=True)
            return encode_data((vectors[1:] * vectors[0]).sum(1))
        if (given := self.body.parameters) is not None:
            described = self.served.description
            activation = given.function_to_apply or described.activation
            return labelled(rows, described.labels, activation, given.top_k)
        return super().document(rows)
