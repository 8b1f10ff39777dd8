"""`Client`: one method for each route."""

import io
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, overload

import httpx

from shapeserve.client import bodies, photos, tables, text
from shapeserve.client.bodies import Source, json_request
from shapeserve.client.channel import Channel, path_of, read
from shapeserve.client.events import is_event_stream, read_events
from shapeserve.client.failures import TimedOut, from_transport
from shapeserve.client.photos import Photo
from shapeserve.client.uploads import model_content
from shapeserve.errors import InvalidRequest, InvalidState, NotReady, quote
from shapeserve.tasks.tables.frames import library_of
from shapeserve.tensors.dtypes import Array

if TYPE_CHECKING:
    from shapeserve.client.stream import Stream

Document: TypeAlias = dict[str, Any]
Version: TypeAlias = str | int | None
Specs: TypeAlias = Mapping[str, Any] | Sequence[Any]
Frame = TypeVar("Frame")

_POLL_SECONDS = 0.2


class Client:
    """Calls a Shapeserve server. Threads may share one.

    `timeout` is in seconds, for each wait on the network. Calls that change nothing are tried up
    to `retries` more times. Other options, such as `verify`, are for `httpx.Client`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        timeout: float | None = 300,
        retries: int = 3,
        **httpx_options: Any,
    ) -> None:
        self._channel = Channel(url, api_key, admin_key, timeout, retries, httpx_options)
        self._needs_json: set[tuple[str, Version, tuple[str, ...]]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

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
            request["params"] = _given(outputs=names, version=version)
            path = path_of("models", model, "predict")
            reply = self._channel.send("POST", path, **options, **request)
            return read(reply, partial(tables.results, feeds))
        if (model, version, names) not in self._needs_json:
            path = path_of("v2", "models", model, *_version_parts(version), "infer")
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
        request = json_request(_given(inputs=inputs or {}, outputs=names, version=version))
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

        path, query = path_of("models", model, "stream"), _given(outputs=outputs, version=version)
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
                {**(query or {}), **_given(version=version)},
            )
            return self._channel.send(
                "POST", path, params=params, timeout=timeout, stream=stream, **request
            )

    def health(self) -> Document:
        """`live`, `ready`, and each model's state. Does not raise if the server is not ready."""
        try:
            return self._json("GET", "/health")
        except NotReady as error:
            if "ready" not in error.details:
                raise
            return error.to_json()

    def is_ready(self) -> bool:
        """False too if the server cannot be reached."""
        try:
            return bool(self._json("GET", "/health/ready").get("ready"))
        except (NotReady, TimedOut):
            return False

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._channel.send("GET", "/metrics", safe=True).text

    def models(self) -> list[Document]:
        reply = self._channel.send("GET", "/models", safe=True)
        return read(reply, lambda reply: list(reply.json()["models"]))

    def model(self, model: str) -> Document:
        """Its `state`, `version`, `versions`, `inputs`, `outputs` and `batching`."""
        return self._json("GET", path_of("models", model), safe=True)

    def shapes(
        self,
        model: str,
        inputs: Specs = (),
        values: Mapping[str, Any] | None = None,
        *,
        row_by_row: bool | None = None,
    ) -> dict[str, Document]:
        """The output specs, by name, that a resize to `inputs` would give."""
        tensors = {name: bodies.named_tensor(name, v) for name, v in (values or {}).items()}
        request = json_request(_given(inputs=_specs(inputs), values=tensors, row_by_row=row_by_row))
        reply = self._channel.send("POST", path_of("models", model, "shapes"), safe=True, **request)
        return read(reply, lambda reply: {spec["name"]: spec for spec in reply.json()["outputs"]})

    def resize(
        self, model: str, inputs: Specs, *, force: bool = False, row_by_row: bool | None = None
    ) -> Document:
        """`inputs` are shapes by name, or a list of `InputSpec`s or of dicts like them."""
        body = _given(inputs=_specs(inputs), force=force or None, row_by_row=row_by_row)
        return self._admin("POST", model, "resize", **json_request(body))

    def reset_shapes(self, model: str) -> Document:
        return self._admin("DELETE", model, "resize")

    def upload(
        self, model: str, source: Source, *, stage: bool = False, force: bool = False
    ) -> Document:
        """Make the next version from a model's file or its bytes, or from its folder."""
        with model_content(source) as content:
            return self._admin("PUT", model, content=content, params=_flags(stage, force))

    def set_traffic(
        self,
        model: str,
        split: Mapping[Any, float] | None = None,
        *,
        shadow: Version = None,
        force: bool = False,
    ) -> Document:
        """`split` has percentages by version. The `shadow` gets copies of the requests."""
        shares = {str(version): share for version, share in (split or {}).items()}
        request = json_request(_given(split=shares, shadow=shadow))
        return self._admin("PUT", model, "traffic", params=_flags(False, force), **request)

    def traffic(self, model: str) -> Document:
        """The `split` and the `shadow`, with its `report`."""
        return self._admin("GET", model, "traffic")

    def reset_traffic(self, model: str) -> Document:
        return self._admin("DELETE", model, "traffic")

    def promote(self, model: str, version: str | int, *, force: bool = False) -> Document:
        params = _flags(False, force)
        return self._admin("POST", model, "versions", version, "promote", params=params)

    def delete(self, model: str, version: Version = None, *, force: bool = False) -> Document:
        """`force` deletes a version although a pipeline needs it."""
        flags = _flags(False, force and version is not None)
        return self._admin("DELETE", model, *_version_parts(version), params=flags)

    def roll_back(self, model: str) -> Document:
        """Delete the default version, so that the one before it serves."""
        info = self.model(model)
        if "previous_version" not in info:
            raise InvalidState(f"model {model!r} has no earlier version to roll back to")
        return self.delete(
            model, [v for v in info["versions"] if v not in info.get("staged", ())][-1]
        )

    def load(self, model: str) -> Document:
        return self._admin("POST", model, "load")

    def unload(self, model: str) -> Document:
        return self._admin("POST", model, "unload")

    def weights(self, model: str, *, version: Version = None) -> dict[str, Array]:
        path, params = path_of("models", model, "weights"), _given(version=version)
        reply = self._channel.send("GET", path, safe=True, admin=True, params=params)
        return read(reply, bodies.npz_arrays)

    def update_weights(
        self,
        model: str,
        weights: Mapping[str, Any] | Source,
        *,
        stage: bool = False,
        force: bool = False,
    ) -> Document:
        """Some or all weights, as arrays or an `.npz` or safetensors file. Makes a version."""
        source = bodies.npz_content(weights) if isinstance(weights, Mapping) else weights
        with bodies.opened(source) as content:
            return self._admin(
                "PUT", model, "weights", content=content, params=_flags(stage, force)
            )

    def export(self, model: str, **options: Any) -> bytes:
        """The model as an ONNX file. `options` are the route's, such as `quantization_type`."""
        path, request = path_of("models", model, "export"), json_request(options)
        return self._channel.send("POST", path, safe=True, admin=True, **request).content

    def train(self, model: str, data: Mapping[str, Any], **settings: Any) -> Document:
        """Start a job on arrays for each input and `label`. Returns its status, with `job`."""
        content = bodies.npz_content(data)
        return self._admin("POST", model, "train", content=content, params=_given(**settings))

    def jobs(self, model: str) -> list[Document]:
        return list(self._admin("GET", model, "train")["jobs"])

    def job(self, model: str, job: str) -> Document:
        return self._admin("GET", model, "train", job)

    def cancel_job(self, model: str, job: str) -> Document:
        return self._admin("DELETE", model, "train", job)

    def wait_for_job(self, model: str, job: str, *, timeout: float | None = None) -> Document:
        """The job's status once its `state` is no longer "running"."""
        started = time.monotonic()
        while (status := self.job(model, job))["state"] == "running":
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimedOut(f"job {job} is still running after {timeout:g} s", job=job)
            time.sleep(_POLL_SECONDS)
        return status

    def _run(self, path: str, body: Document, timeout: float | None) -> httpx.Response:
        return self._channel.send("POST", path, safe=True, timeout=timeout, **json_request(body))

    def _admin(self, method: str, *parts: str | int, **request: Any) -> Document:
        path = path_of("models", *parts)
        return self._json(method, path, admin=True, safe=method == "GET", **request)

    def _json(self, method: str, path: str, **request: Any) -> Document:
        return read(self._channel.send(method, path, **request), _document)


def _document(reply: httpx.Response) -> Document:
    return {**reply.json()}


def _given(**fields: Any) -> Document:
    return {name: value for name, value in fields.items() if value is not None}


def _flags(stage: bool, force: bool) -> Document:
    return _given(stage=stage or None, force=force or None)


def _version_parts(version: Version) -> tuple[str | int, ...]:
    return () if version is None else ("versions", version)


def _specs(inputs: Specs) -> Any:
    # Duck-typed, because importing InputSpec would import pydantic.
    def fields(spec: Any) -> Any:
        return spec.model_dump(exclude_unset=True) if hasattr(spec, "model_dump") else spec

    if isinstance(inputs, Mapping):
        return {name: fields(spec) for name, spec in inputs.items()}
    return [fields(spec) for spec in inputs]


def _part(field: str, file: Source, stack: ExitStack) -> tuple[str, Any]:
    if isinstance(file, bytes | bytearray | memoryview):
        return field, io.BytesIO(file)  # which httpx sends in pieces
    return Path(file).name, stack.enter_context(bodies.opened(file))
