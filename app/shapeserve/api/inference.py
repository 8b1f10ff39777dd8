"""The way of every inference request, whichever protocol it speaks."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from shapeserve.api.access import Access
from shapeserve.api.exchange import SMALL_BYTES, Exchange, Reply
from shapeserve.serving.registry import Registry
from shapeserve.serving.served import Served
from shapeserve.tensors.signature import Feeds, Signature
from shapeserve.wire.compression import GZIP_MAGIC, expand
from shapeserve.wire.limits import Limits

# Work on more than this leaves the event loop, so that health and small requests get turns.
_LARGE_BYTES = 4 << 20


class Call(Protocol):
    """A request whose envelope has been read, in some protocol."""

    model: str | None
    version: str | None
    outputs: list[str] | None
    timeout_seconds: float | None

    def decode(self, signature: Signature) -> Feeds: ...

    def encode(self, served: Served, results: Feeds) -> Reply: ...


class Route(NamedTuple):
    """A protocol, and what the path itself says."""

    open: Callable[[Exchange, bytes, Limits, str | None, str | None], Call]
    model: str | None = None
    version: str | None = None


class Inference:
    def __init__(self, registry: Registry, access: Access) -> None:
        self._registry, self._access = registry, access
        self._limits = registry.settings.limits
        self._timeout_seconds = registry.settings.timeout_seconds

    async def answer(self, exchange: Exchange, route: Route) -> Reply:
        self._access.require_user(exchange)
        if route.model is not None and (entry := self._registry.entries.get(route.model)):
            exchange.model = route.model
            if entry.served is not None and route.version is None:
                entry.served.scheduler.check_room()
        body = await read_expanded(exchange, self._limits)
        exchange.set_deadline(self._timeout_seconds)
        large = len(body) > _LARGE_BYTES
        opening = (exchange, body, self._limits, route.model, route.version)
        call = await asyncio.to_thread(route.open, *opening) if large else route.open(*opening)
        if call.timeout_seconds is not None:
            exchange.set_deadline(min(call.timeout_seconds, self._timeout_seconds))

        if call.model in self._registry.entries:
            exchange.model = call.model or ""
        served = await self._registry.serving(call.model, call.version)
        exchange.model, exchange.version = served.id, served.version
        served.scheduler.check_room()
        signature = served.signature
        outputs = signature.select_outputs(call.outputs)
        feeds = await asyncio.to_thread(call.decode, signature) if large else call.decode(signature)
        results = await self.run(exchange, served, feeds, outputs)
        if _size(results) > _LARGE_BYTES:
            return await asyncio.to_thread(call.encode, served, results)
        return call.encode(served, results)

    async def run(
        self, exchange: Exchange, served: Served, feeds: Feeds, outputs: tuple[str, ...]
    ) -> Feeds:
        """Check converted feeds, queue them, and check the size of what they give."""
        signature = served.signature
        signature.check(feeds)
        if (size := _size(feeds)) > SMALL_BYTES:
            exchange.hold(size)
        results = await served.scheduler.run(feeds, outputs)
        if _size(results) > self._limits.max_tensor_bytes:
            for name, result in results.items():
                port = signature.outputs[name]
                elements = _size({name: result}) // port.dtype.numpy.itemsize
                self._limits.check_tensor(name, getattr(result, "shape", [elements]), port.dtype)
        return results


async def read_expanded(exchange: Exchange, limits: Limits) -> bytes:
    body = await exchange.read_body()
    encoding = exchange.headers.get(b"content-encoding")
    # Raw tensors can start with any bytes; no other body starts as gzip does.
    if encoding is None and body.startswith(GZIP_MAGIC):
        encoding = None if b"inference-header-content-length" in exchange.headers else b"gzip"
    if encoding is None:
        return body
    body = await asyncio.to_thread(expand, body, encoding.decode("latin-1"), limits)
    exchange.hold(len(body))
    return body


def _size(values: Feeds) -> int:
    size = 0
    for value in values.values():
        if isinstance(value, np.ndarray):
            size += value.nbytes
        elif isinstance(value, list):
            size += sum(getattr(item, "nbytes", 0) for item in value)
    return size
