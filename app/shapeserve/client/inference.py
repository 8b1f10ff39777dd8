"""The calls of `Client` that run a model."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import httpx

from shapeserve.client import bodies, photos, tables, text
from shapeserve.client.bodies import Source, json_request
from shapeserve.client.channel import Channel, path_of, read
from shapeserve.client.events import is_event_stream, read_events
from shapeserve.client.failures import from_transport
from shapeserve.client.photos import Photo
from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.tables.frames import library_of
from shapeserve.tensors.dtypes import Array

if TYPE_CHECKING:
    from shapeserve.client.stream import Stream

Document: TypeAlias = dict[str, Any]
Version: TypeAlias = str | int | None
Frame = TypeVar("Frame")


class InferenceCalls:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._needs_json: set[tuple[str, Version, tuple[str, ...]]] = set()

    @overload
    def predict(
        self,
        model: str,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        version: Version = None,
        timeout: float | None = None,
    ) -> dict[str, Any]: ...

    @overload
    def predict(
        self,
        model: str,
        feeds: Frame,
        outputs: Sequence[str] | None = None,
        *,
        version: Version = None,
        timeout: float | None = None,
    ) -> Frame: ...

    def predict(
        self,
        model: str,
        feeds: Any,
        outputs: Sequence[str] | None = None,
        *,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        """Arrays by input name in, arrays by output name out. A sequence is a list of arrays.

        A pandas or polars frame gets a frame, with a row for each of its own.
        """
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs or ())
        options: Document = {"safe": True, "timeout": timeout}
        if not isinstance(feeds, Mapping):
            if library_of(feeds) is None:
                got = type(feeds).__name__
                raise InvalidRequest(f"feeds are a dict of inputs by name, or a frame; got {got}")
            request = tables.request(feeds)
            request["params"] = given(outputs=names, version=version)
            path = path_of("models", model, "predict")
            reply = self._channel.send("POST", path, **options, **request)
            return read(reply, partial(tables.results, feeds))
        if (model, version, names) not in self._needs_json:
            path = path_of("v2", "models", model, *version_parts(version), "infer")
            try:
                request = bodies.binary_request(feeds, names)
                reply = self._channel.send("POST", path, **options, **request)
                return read(reply, bodies.binary_outputs)
            except InvalidRequest as error:
                # Binary tensors cannot carry a sequence or a map, and the server says so.
                if error.details.get("route") != "/predict":
                    raise
                self._needs_json.add((model, version, names))
        inputs = [bodies.named_tensor(name, v) for name, v in feeds.items() if v is not None]
        request = json_request(given(inputs=inputs or {}, outputs=names, version=version))
        path = path_of("models", model, "predict")
        return read(self._channel.send("POST", path, **options, **request), bodies.json_outputs)

    def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Array:
        """A float32 row for each text; for one `str`, only its vector.

        `options` are the route's: `prompt_name`, `dimensions`, `truncate` and `version`.
        """
        body = {"model": model, "input": text.listed(texts), "encoding_format": "base64"}
        vectors = read(self._run("/v1/embeddings", body | options, timeout), text.vectors)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Document]:
        """An `index` and a `relevance_score` for each document, best first.

        `options` are the route's, such as `top_n`, `truncate` and `version`.
        """
        body = {"model": model, "query": query, "documents": text.listed(documents)}
        return read(self._run("/v2/rerank", body | options, timeout), text.results)

    def classify(
        self,
        model: str,
        inputs: str | Photo | Iterable[str | Sequence[str]] | Iterable[Photo],
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> list[Any]:
        """A list of `label` and `score` for each text, pair or photo; for just one, only its list.

        A photo is a `Path`, an open file or its bytes. `options` are the route's, such as `top`,
        `truncate` and `version`.
        """
        given: Any = inputs
        is_one = isinstance(given, str) or photos.is_photo(given)
        if not is_one and not isinstance(given, Iterable):
            raise InvalidRequest(f"give texts, or photos as a Path or bytes, got {quote(given)}")
        path, items = (
            path_of("models", model, "classify"),
            text.listed([given] if is_one else given),
        )
        if any(map(photos.is_photo, items)):
            request = photos.request(items, options)
            reply = self._channel.send("POST", path, safe=True, timeout=timeout, **request)
        else:
            reply = self._run(path, {"inputs": items} | options, timeout)
        results = read(reply, text.results)
        return results[0] if is_one else results

    def invoke(
        self,
        model: str,
        body: Any = None,
        *,
        files: Mapping[str, Source] | None = None,
        query: Mapping[str, Any] | None = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        """Call a model's hooks with bytes, text, a `Path` or JSON values; or with a form of
        `files`, whose other fields are `body`. Never retried, since a hook may have effects."""
        reply = self._invoke(model, body, files, query, version, timeout, stream=False)
        return (
            [*read_events([reply.content])]
            if is_event_stream(reply)
            else read(reply, bodies.hook_reply)
        )

    def events(
        self,
        model: str,
        body: Any = None,
        *,
        files: Mapping[str, Source] | None = None,
        query: Mapping[str, Any] | None = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Iterator[Any]:
        """As `invoke`, but gives what a `handle` hook yields as it comes. Closing it stops that."""
        with closing(
            self._invoke(model, body, files, query, version, timeout, stream=True)
        ) as reply:
            try:
                if is_event_stream(reply):
                    yield from read_events(reply.iter_bytes())
                else:
                    reply.read()
                    yield read(reply, bodies.hook_reply)
            except httpx.RequestError as error:
                raise from_transport(error, safe=False) from error

    def stream(
        self,
        model: str,
        outputs: Sequence[str] | None = None,
        *,
        version: Version = None,
        timeout: float | None = None,
    ) -> "Stream":
        """Start a sequence. Use it in a `with` block, and call its `predict` for each step."""
        from shapeserve.client.stream import Stream

        path, query = path_of("models", model, "stream"), given(outputs=outputs, version=version)
        return Stream(*self._channel.websocket(path, query, timeout))

    def _invoke(
        self,
        model: str,
        body: Any,
        files: Mapping[str, Source] | None,
        query: Mapping[str, Any] | None,
        version: Version,
        timeout: float | None,
        *,
        stream: bool,
    ) -> httpx.Response:
        with ExitStack() as stack:
            if not files:
                request = stack.enter_context(bodies.hook_request(body))
            elif body is None or isinstance(body, Mapping):
                parts = {name: _part(name, file, stack) for name, file in files.items()}
                request = {"files": parts, "data": body}
            else:
                raise InvalidRequest("beside files, the body is a dict of the form's other fields")
            path, params = (
                path_of("models", model, "invoke"),
                {**(query or {}), **given(version=version)},
            )
            return self._channel.send(
                "POST", path, params=params, timeout=timeout, stream=stream, **request
            )

    def _run(self, path: str, body: Document, timeout: float | None) -> httpx.Response:
        return self._channel.send("POST", path, safe=True, timeout=timeout, **json_request(body))


def given(**fields: Any) -> Document:
    return {name: value for name, value in fields.items() if value is not None}


def version_parts(version: Version) -> tuple[str | int, ...]:
    return () if version is None else ("versions", version)


def _part(field: str, file: Source, stack: ExitStack) -> tuple[str, Any]:
    if isinstance(file, bytes | bytearray | memoryview):
        return field, io.BytesIO(file)  # which httpx sends in pieces
    return Path(file).name, stack.enter_context(bodies.opened(file))
