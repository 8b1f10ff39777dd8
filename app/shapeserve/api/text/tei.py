"""What the routes of text-embeddings-inference have in common."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from shapeserve.api.text.call import TextRequest
from shapeserve.errors import ShapeserveError
from shapeserve.tasks.text.tokenizer import Side


def _lowercase(side: object) -> object:
    return side.lower() if isinstance(side, str) else side


class TeiRequest(TextRequest):
    truncation_direction: Annotated[Side, BeforeValidator(_lowercase)] | None = None
    """The end at which a text is cut."""


def tei_error(error: ShapeserveError) -> dict[str, Any]:
    kind = (
        "Validation" if error.status < 500 else "Overloaded" if error.status == 503 else "Backend"
    )
    return error.to_json() | {"error_type": kind}
