"""Embeddings, as OpenAI's and text-embeddings-inference's clients ask for them."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from shapeserve.api.text.call import Count, TextCall, TextRequest, as_texts
from shapeserve.api.text.tei import TeiRequest, tei_error
from shapeserve.errors import InvalidRequest, ShapeserveError
from shapeserve.tasks.text.options import Task
from shapeserve.tasks.text.results import embeddings
from shapeserve.tasks.text.tokenizer import Limit, Text
from shapeserve.tensors.dtypes import Array
from shapeserve.wire.json_reply import encode_data, encode_rows


class _EmbedRequest(TextRequest):
    dimensions: Count | None = None
    """Keep only so many. It suits a model that was trained for it (Matryoshka)."""
    prompt_name: str | None = None
    """Which of the model's prompts goes before each text, such as "query"."""


class OpenAIError(BaseModel, extra="allow"):
    message: str
    type: str
    param: None
    code: str


class OpenAIErrorReply(BaseModel):
    error: OpenAIError


class OpenAIRequest(_EmbedRequest):
    input: Any
    """A text, or a list of texts."""
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None
    """Not used."""


class EmbedRequest(_EmbedRequest, TeiRequest):
    inputs: Any
    """A text, or a list of texts."""
    normalize: bool | None = True
    encoding_format: Literal["float"] | None = None


_Schema = TypeVar("_Schema", bound=_EmbedRequest)


class _EmbedCall(TextCall[_Schema]):
    task: Task = "embed"

    def check(self) -> None:
        self.prompt_name, width = self.body.prompt_name, self.served.description.width
        if (self.body.dimensions or 0) > width:
            raise InvalidRequest(f"dimensions is {self.body.dimensions}, but the model has {width}")


class OpenAICall(_EmbedCall[OpenAIRequest]):
    """Embed texts, as OpenAI's API does."""

    schema, field = OpenAIRequest, "input"

    @staticmethod
    def error_document(error: ShapeserveError) -> dict[str, Any]:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        fields = {"message": str(error), "type": kind, "param": None, "code": error.code}
        return {"error": error.details | fields}

    def read_texts(self) -> Sequence[Text]:
        return as_texts(self.body.input, self.field)

    def document(self, rows: Array) -> Any:
        described, asked = self.served.description, self.body.dimensions
        # The model's own `truncate_dim` cuts after normalising, as sentence-transformers does.
        vectors = embeddings(rows, asked, normalize=described.normalizes)
        vectors = vectors[:, : asked or described.dimensions]
        encode = _as_base64 if self.body.encoding_format == "base64" else encode_data

        def items(start: int, end: int) -> list[dict[str, Any]]:
            return [
                {"object": "embedding", "index": at, "embedding": encode(vectors[at])}
                for at in range(start, end)
            ]

        return {
            "object": "list",
            "data": encode_rows(len(vectors), vectors.shape[1], items),
            "model": self.served.id,
            "usage": {"prompt_tokens": self.tokens, "total_tokens": self.tokens},
        }


class EmbedCall(_EmbedCall[EmbedRequest]):
    """Embed texts, as text-embeddings-inference does. The reply is a list of vectors."""

    schema, field = EmbedRequest, "inputs"
    error_document = staticmethod(tei_error)

    def read_texts(self) -> Sequence[Text]:
        return as_texts(self.body.inputs, self.field)

    def limit(self) -> Limit:
        return super().limit()._replace(side=self.body.truncation_direction)

    def vectors(self, rows: Array, *, normalize: bool) -> Array:
        dimensions = self.body.dimensions or self.served.description.dimensions
        return embeddings(rows, dimensions, normalize=normalize)

    def document(self, rows: Array) -> Any:
        return encode_data(self.vectors(rows, normalize=self.body.normalize is not False))


def _as_base64(vector: Array) -> str:
    return b64encode(vector.astype("<f4").tobytes()).decode()
