"""The request that a hook gets, and the reply that it may return. Both are public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shapeserve.api.native.forms import Form, Upload, media_type, read_multipart, read_pairs
from shapeserve.errors import HookFailed, InvalidRequest
from shapeserve.serving.pipelines.hook_models import Models
from shapeserve.tensors.signature import Tensors
from shapeserve.text import decode
from shapeserve.wire.json_text import parse_generally
from shapeserve.wire.limits import Limits


@dataclass(eq=False, repr=False)
class HookRequest:
    """One call of `/invoke`. Both hooks get the same object.

    The hook says how the body is read, by the attribute that it asks for: Content-Type cannot,
    since curl calls JSON and photos alike a form. What cannot be read that way is a 400.
    """

    _sent: bytes
    _limits: Limits
    headers: Mapping[str, str]
    query: Mapping[str, str]
    model: str
    version: str
    labels: Mapping[str, Sequence[str] | Sequence[int]]  # of classes, by output
    inputs: Tensors = field(default_factory=dict)  # what the model ran on, once it has
    state: dict[str, Any] = field(default_factory=dict)  # the hooks' own
    _models: Models | None = None

    @property
    def models(self) -> Models:
        """The server's models by id, to run in process."""
        if self._models is None:
            raise HookFailed("only a `handle` hook can run other models")
        return self._models

    @property
    def body(self) -> bytes:
        """The body as it was sent; of a multipart form, its one file."""
        if self._multipart is None:
            return self._sent
        if len(self.files) != 1:
            hint = None if self.files else "with curl, write -F file=@PATH"
            message = f"the form must hold one file, and has {len(self.files)}"
            raise InvalidRequest(message, hint=hint)
        return self.files[0].body

    @property
    def content_type(self) -> str:
        """The media type of `body`, such as "image/png", if the caller cared to say."""
        if len(self.files) == 1:
            return self.files[0].content_type
        return media_type(self.headers.get("content-type", ""))

    @cached_property
    def text(self) -> str:
        return decode(self.body, "the body", InvalidRequest)

    @cached_property
    def json(self) -> Any:
        return parse_generally(self.body, self._limits)

    @property
    def files(self) -> list[Upload]:
        return [] if self._multipart is None else self._multipart.files

    @cached_property
    def form(self) -> dict[str, str]:
        """The text fields of a multipart or URL-encoded form."""
        return read_pairs(self.text) if self._multipart is None else self._multipart.fields

    @cached_property
    def _multipart(self) -> Form | None:
        content_type = self.headers.get("content-type", "")
        if media_type(content_type) != "multipart/form-data":
            return None
        return read_multipart(self._sent, content_type)


@dataclass(frozen=True)
class HookReply:
    """What `postprocess` or `handle` returns to name the reply's Content-Type."""

    body: bytes | str
    content_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.body, bytes | str):
            raise TypeError(f"a reply's body is bytes or text, got {type(self.body).__name__}")
        if not (self.content_type.isascii() and self.content_type.isprintable()):
            raise ValueError(f"{self.content_type!r} cannot be a Content-Type")
