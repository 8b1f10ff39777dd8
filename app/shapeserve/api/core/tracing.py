"""OpenTelemetry traces: one server span a request, under the caller's own."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPMethod
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from opentelemetry.trace import NoOpTracer, SpanKind, StatusCode, Tracer

from shapeserve.api.core.request_context import RequestContext
from shapeserve.errors import InvalidSettings, install_hint, quote, suggest

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Attributes = dict[str, str | int]

_OTLP = {
    "http/protobuf": "otlp_proto_http",
    "grpc": "otlp_proto_grpc",
    "http/json": "otlp_json_http",
}
_MAX_TEXT = 200  # of what a caller chooses


class Tracing:
    def __init__(self) -> None:
        from opentelemetry.propagate import get_global_textmap  # reads OTEL_PROPAGATORS

        self._exporters = _chosen_exporters()
        self._tracer: Tracer = NoOpTracer()
        self._propagator = get_global_textmap()

    @contextmanager
    def exporting(self) -> Iterator[None]:
        """Call in the worker, since an exporter has a thread."""
        if not self._exporters:
            yield
            return
        provider = _start_provider(self._exporters)
        self._tracer = provider.get_tracer("shapeserve")
        try:
            yield
        finally:
            provider.shutdown()

    def record(self, request: RequestContext, seconds: float) -> None:
        ended = time.time_ns()
        carrier = {name.decode("latin-1"): request.header(name) for name in request.headers}
        name, attributes = (_rpc if request.peer.scheme == "grpc" else _http)(request)
        span = self._tracer.start_span(
            f"predict {request.model}".strip() if request.is_inference else name,
            self._propagator.extract(carrier),
            SpanKind.SERVER,
            {
                **attributes,
                "shapeserve.model": request.model,
                "shapeserve.outcome": request.outcome,
                "shapeserve.request_id": request.id.decode(),
            },
            start_time=ended - int(seconds * 1e9),
        )
        if request.status >= 500:  # by the conventions, a 4xx is no error of the server's
            span.set_attribute("error.type", str(request.status))
            span.set_status(StatusCode.ERROR)
        span.end(ended)


def _rpc(request: RequestContext) -> tuple[str, Attributes]:
    name = request.target.path.lstrip("/")
    return name, {"rpc.system": "grpc", "rpc.method": name}


def _http(request: RequestContext) -> tuple[str, Attributes]:
    """The query is left out, since a hook's may hold a caller's data."""
    (method, path, _), route, peer = request.target, request.route, request.peer
    is_known = method in HTTPMethod.__members__
    attributes = {
        "http.request.method": method if is_known else "_OTHER",
        "http.request.method_original": None if is_known else method,
        "http.response.status_code": request.status,
        "http.route": route,
        "url.path": path[:_MAX_TEXT],
        "url.scheme": peer.scheme,
        "network.protocol.version": peer.http_version,
        "client.address": peer.address,
        "user_agent.original": request.header(b"user-agent")[:_MAX_TEXT],
    }
    name = f"{method if is_known else 'HTTP'} {route}".strip()
    return name, {key: value for key, value in attributes.items() if value}


def _chosen_exporters() -> list[EntryPoint]:
    """Imports none of them, so it is safe before a fork."""
    installed = {each.name: each for each in entry_points(group="opentelemetry_traces_exporter")}
    chosen = []
    for name in map(str.strip, (_variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        if name == "otlp" and (name := _otlp_exporter()) not in installed:
            raise InvalidSettings("--otel needs the otel extra", hint=install_hint("otel"))
        if name in installed:
            chosen.append(installed[name])
        elif name != "none":
            raise InvalidSettings(
                f"OTEL_TRACES_EXPORTER names {quote(name)}, which is not installed",
                hint=suggest(name, ["otlp", "none", *installed], "exporters"),
            )
    return chosen


def _start_provider(exporters: list[EntryPoint]) -> "TracerProvider":
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "shapeserve"}))
    provider = TracerProvider(resource=resource)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter.load()()))
    return provider


def _otlp_exporter() -> str:
    protocol = (
        _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
        or "http/protobuf"
    )
    if protocol not in _OTLP:
        hint = suggest(protocol, _OTLP, "protocols")
        raise InvalidSettings(f"OTLP has no protocol {quote(protocol)}", hint=hint)
    return _OTLP[protocol]


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
