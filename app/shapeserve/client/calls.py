"""`Client`: one method for each route. Those that run a model are in `inference.py`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import httpx

from shapeserve.client import bodies
from shapeserve.client.bodies import Source, json_request
from shapeserve.client.channel import Channel, path_of, read
from shapeserve.client.failures import TimedOut
from shapeserve.client.inference import Document, InferenceCalls, Version, given, version_parts
from shapeserve.client.uploads import model_content
from shapeserve.errors import InvalidState, NotReady
from shapeserve.tensors.dtypes import Array

Specs: TypeAlias = Mapping[str, Any] | Sequence[Any]

_POLL_SECONDS = 0.2


class Client(InferenceCalls):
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
        super().__init__(Channel(url, api_key, admin_key, timeout, retries, httpx_options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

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
        request = json_request(given(inputs=_specs(inputs), values=tensors, row_by_row=row_by_row))
        reply = self._channel.send("POST", path_of("models", model, "shapes"), safe=True, **request)
        return read(reply, lambda reply: {spec["name"]: spec for spec in reply.json()["outputs"]})

    def resize(
        self, model: str, inputs: Specs, *, force: bool = False, row_by_row: bool | None = None
    ) -> Document:
        """`inputs` are shapes by name, or a list of `InputSpec`s or of dicts like them."""
        body = given(inputs=_specs(inputs), force=force or None, row_by_row=row_by_row)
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
        request = json_request(given(split=shares, shadow=shadow))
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
        return self._admin("DELETE", model, *version_parts(version), params=flags)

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
        path, params = path_of("models", model, "weights"), given(version=version)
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
        return self._admin("POST", model, "train", content=content, params=given(**settings))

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

    def _admin(self, method: str, *parts: str | int, **request: Any) -> Document:
        path = path_of("models", *parts)
        return self._json(method, path, admin=True, safe=method == "GET", **request)

    def _json(self, method: str, path: str, **request: Any) -> Document:
        return read(self._channel.send(method, path, **request), _document)


def _document(reply: httpx.Response) -> Document:
    return {**reply.json()}


def _flags(stage: bool, force: bool) -> Document:
    return given(stage=stage or None, force=force or None)


def _specs(inputs: Specs) -> Any:
    # Duck-typed, because importing InputSpec would import pydantic.
    def fields(spec: Any) -> Any:
        return spec.model_dump(exclude_unset=True) if hasattr(spec, "model_dump") else spec

    if isinstance(inputs, Mapping):
        return {name: fields(spec) for name, spec in inputs.items()}
    return [fields(spec) for spec in inputs]
