"""Reranking, as Cohere's, Jina's and text-embeddings-inference's clients ask for it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from shapeserve.api.text.call import Count, TextCall, TextRequest, as_texts
from shapeserve.api.text.tei import TeiRequest, tei_error
from shapeserve.errors import InvalidRequest, ShapeserveError
from shapeserve.tasks.classes import best_first, scores
from shapeserve.tasks.text.tokenizer import Limit, Text
from shapeserve.tensors.dtypes import Array


class _RerankRequest(TextRequest):
    query: Annotated[str, Field(min_length=1)]
    raw_scores: bool = False
    """Give the model's own scores, without the sigmoid."""


class CohereRequest(_RerankRequest):
    documents: Any
    """Texts, or objects with a `text`."""
    top_n: Count | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Literal[1] | None = None
    rank_fields: list[Literal["text"]] | None = None
    priority: int | None = None
    """Cohere's client may send it. It has no effect."""


class RerankRequest(_RerankRequest, TeiRequest):
    texts: Any
    return_text: bool = False


_Schema = TypeVar("_Schema", bound=_RerankRequest)


class _RerankCall(TextCall[_Schema]):
    task = "rerank"
    documents: list[Text]

    def pairs(self, documents: object) -> Sequence[Text]:
        if isinstance(documents, str):
            raise InvalidRequest(f"{self.field} must be a list of texts, and not one text")
        self.documents = as_texts(documents, self.field)
        return [(self.body.query, str(document)) for document in self.documents]

    def limit(self) -> Limit:
        """Documents are cut unless that is refused, and a query only if it is asked for."""
        return Limit(self.truncates(by_default=False), cuts_second=self.truncates(by_default=True))

    def ranked(self, rows: Array, count: int | None, key: str) -> Iterator[dict[str, Any]]:
        values = scores(rows, "none" if self.body.raw_scores else "sigmoid")[:, 0]
        for at in best_first(rows[:, 0], count):
            marks = {"truncated": True} if self.encoded[at].is_truncated else {}
            yield {"index": at, key: float(values[at]), **marks}


class CohereCall(_RerankCall[CohereRequest]):
    """Score documents against a query, as Cohere's and Jina's APIs do. The best come first."""

    schema, field = CohereRequest, "documents"

    @staticmethod
    def error_document(error: ShapeserveError) -> dict[str, Any]:
        return error.to_json() | {"message": str(error)}

    def read_texts(self) -> Sequence[Text]:
        if isinstance(documents := self.body.documents, list):
            documents = [d.get("text", d) if isinstance(d, dict) else d for d in documents]
        return self.pairs(documents)

    def limit(self) -> Limit:
        return super().limit()._replace(second=self.body.max_tokens_per_doc)

    def document(self, rows: Array) -> Any:
        results = list(self.ranked(rows, self.body.top_n, "relevance_score"))
        for result in results if self.body.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]]}
        return {
            "id": self._request.id.decode(),
            "model": self.served.id,
            "results": results,
            "usage": {"total_tokens": self.tokens},
        }


class RerankCall(_RerankCall[RerankRequest]):
    """Score texts against a query, as text-embeddings-inference does. The best come first."""

    schema, field = RerankRequest, "texts"
    error_document = staticmethod(tei_error)

    def read_texts(self) -> Sequence[Text]:
        return self.pairs(self.body.texts)

    def limit(self) -> Limit:
        return super().limit()._replace(side=self.body.truncation_direction)

    def document(self, rows: Array) -> Any:
        results = list(self.ranked(rows, None, "score"))
        for result in results if self.body.return_text else ():
            result["text"] = self.documents[result["index"]]
        return results
