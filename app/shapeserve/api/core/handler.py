"""The steps of every inference request: admit, read, preprocess, check, run, postprocess, encode.

A protocol supplies a `Call`, and a transport a `RequestContext`. The fast path drives these
coroutines outside any task, so they must not use `asyncio.timeout` or `current_task`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol, runtime_checkable

from shapeserve.api.core.cpu_budget import CpuBudget
from shapeserve.api.core.forwarding import forward
from shapeserve.api.core.replies import Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SequenceOptions
from shapeserve.api.core.sequence_steps import PendingStep
from shapeserve.errors import InvalidRequest, Overloaded, ShapeserveError, quote
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.metrics.meter import Stage
from shapeserve.serving.peers.links import Links
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.serving.pipelines.served_pipeline import takes_no_tensors
from shapeserve.serving.rollouts.shadows import Answered, Shadows
from shapeserve.serving.sequences.sequences import Sequences
from shapeserve.serving.sequences.state import needs_sequence
from shapeserve.serving.servable import SMALL_BYTES, Servable
from shapeserve.tensors.dtypes import STRING
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of
from shapeserve.wire import Body
from shapeserve.wire.binary import HEADER_LENGTH
from shapeserve.wire.compression import GZIP_MAGIC, expand
from shapeserve.wire.json_text import parsing_cost

_TINY_BYTES = 4 << 10  # quick to decode, whatever it holds
_TEXT_COST = 16


class Processor(Protocol):
    """The stages around the run, for a request that brings something other than tensors."""

    async def preprocess(self, decoded: Any) -> Tensors: ...

    async def postprocess(self, results: Tensors) -> Any: ...


class Reader(Protocol):
    def read(self, body: Body) -> Tensors | None:
        """The feeds, if the body is like the one that this was made from."""


@runtime_checkable
class OwnTemplate(Reader, Protocol):
    """Lets the fast path decode and answer later requests that are like one call's."""

    def write(self, results: Tensors) -> bytes | None: ...


class Call(ABC):
    """One request in one protocol. The constructor reads its envelope."""

    sniffs_gzip = True  # whether a body that starts as gzip does is taken for it
    # Lets the fast path reuse this call, with no `decode`, where only the numbers differ.
    is_repeatable = False
    outputs: list[str] | None = None  # the names asked for, set by the end of `decode`
    timeout_seconds: float | None = None  # the caller's own deadline
    priority = 0  # as in Triton: 1 is the highest, and 0 the model's default
    may_state_priority = False
    sequence: SequenceOptions | None = None

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        """`model` and `version` are what the path says."""
        self.model, self.version = model, version
        self._request, self._limits = request, request.admission.limits

    @classmethod
    def for_body(cls, request: RequestContext, body: Body) -> type["Call"]:
        """The class that reads this body, at a route that takes several kinds."""
        return cls

    @staticmethod
    def error_document(error: ShapeserveError) -> dict[str, Any]:
        return error.to_json()

    def choose(self, models: Iterable[str | None], versions: Iterable[str | int | None]) -> None:
        """Take the model and the version that the query or the body names."""
        self.model = _only("model", [self.model, *models])
        self.version = _only("version", [self.version, *versions]) or None

    async def choose_model(self, manager: ModelManager) -> str | None:
        """The id to look up. Called only if `model` is not one."""
        return self.model

    def read_sequence(self, entry: Entry) -> SequenceOptions | None:
        return self.sequence

    def answer(self, servable: Servable, manager: ModelManager) -> Awaitable[Reply] | None:
        """For a call that runs models by itself, in place of the remaining steps."""
        return None

    def target(self, servable: Servable) -> Servable:
        """What runs this call, under that model's lease."""
        return servable

    def processor(self, servable: Servable) -> Processor | None:
        return None

    def for_shadow(self, feeds: Tensors, results: Tensors) -> Answered:
        """It outlives the request, so it must not refer to this call."""
        return Answered(feeds, results)

    def template(self, body: Body, servable: Servable) -> OwnTemplate | None:
        """For a call that is not repeatable as tensors are. Asked after `decode`."""
        return None

    def decoding_cost(self, servable: Servable, size: int) -> int:
        """The bytes of numbers that would take as long to decode as this body's `size`."""
        is_text = any(spec.dtype is STRING for spec in servable.signature.main_inputs)
        return size * _TEXT_COST if is_text else size

    @abstractmethod
    def decode(self, servable: Servable) -> Any:
        """The input arrays by name or, with a processor, the argument of its `preprocess`."""

    @abstractmethod
    def encode(self, servable: Servable, results: Any) -> Reply:
        """`results` are the outputs, or what the processor made of them."""


class Route(NamedTuple):
    """A protocol, and what the request's path says."""

    call: type[Call]
    template: str = ""
    model: str | None = None
    version: str | None = None


class Prepared(NamedTuple):
    """A request that has passed every check."""

    call: Call
    servable: Servable
    feeds: Tensors
    outputs: tuple[str, ...]
    processor: Processor | None


class Handler:
    def __init__(
        self, manager: ModelManager, shadows: Shadows, sequences: Sequences, links: Links
    ) -> None:
        self._sequences, self._links = sequences, links
        self._manager, self._shadows, self.budget = manager, shadows, CpuBudget()
        self._meter = manager.loader.metrics.meter
        self._limits = manager.settings.limits
        self._timeout_seconds = manager.settings.timeout_seconds

    async def handle(self, request: RequestContext, route: Route) -> Reply:
        prepared = await self.prepare(request, route)
        return prepared if isinstance(prepared, Reply) else await self.run(request, prepared)

    def admit(self, request: RequestContext, route: Route) -> None:
        """Refuse what can be refused without the body."""
        request.is_inference, request.route = True, route.template
        request.require_user()
        request.admission.require_room()
        entries = self._manager.entries
        if route.model is not None and (entry := entries.get(route.model)):
            request.model = route.model
            if entry.served is not None and route.version is None and not entry.plan.on_trial:
                request.version = entry.served.version
                entry.served.check_room(int(route.call.may_state_priority), None)
        elif route.model is None and len(entries) == 1:  # then the body can name no other
            [entry] = entries.values()
            if (served := entry.served) is not None and not entry.plan.on_trial:
                try:
                    served.check_room(int(route.call.may_state_priority), None)
                except Overloaded:
                    request.model, request.version = served.id, served.version
                    raise

    async def prepare(self, request: RequestContext, route: Route) -> Prepared | Reply:
        """Admit, read, preprocess and check. Another worker or a hook may give the reply."""
        self.admit(request, route)

        body = await request.read_body()
        request.set_deadline(self._timeout_seconds)
        body = await decompressed(request, body, sniffs_gzip=route.call.sniffs_gzip)
        read = partial(
            route.call.for_body(request, body), request, body, route.model, route.version
        )
        cost = len(body) if HEADER_LENGTH in request.headers else parsing_cost(body)
        started = perf_counter()
        call = await self.budget.run("read", cost, read)
        reading = perf_counter() - started
        if call.model not in self._manager.entries:
            call.model = await call.choose_model(self._manager)
        sequence = call.sequence
        if call.model is not None and (entry := self._manager.entries.get(call.model)):
            request.model = call.model
            sequence = call.read_sequence(entry)
        request.priority = call.priority
        if stated := [*filter(None, (call.timeout_seconds, request.stated_timeout()))]:
            request.set_deadline(seconds := min(*stated, self._timeout_seconds))
            request.stated_deadline = perf_counter() + seconds
        if request.on_envelope is not None:
            request.on_envelope()
        if sequence is None and request.connection is None:
            servable = request.use(await self._manager.acquire(call.model, call.version, request))
        else:
            step = PendingStep(self._manager, self._sequences, request, call.model, sequence)
            request.step = step
            if (owner := await step.wait_for_turn()) is not None and not request.is_forwarded:
                reply = await forward(self._links, owner, request, route, body)
                step.end()
                return reply
            servable = await step.begin(call.version)
        if (answer := call.answer(servable, self._manager)) is not None:
            return await answer
        if servable.is_stateful and request.sequence is None:
            raise needs_sequence(servable.id)
        return await self._decode(request, call, call.target(servable), cost, reading)

    async def _decode(
        self, request: RequestContext, call: Call, servable: Servable, cost: int, reading: float
    ) -> Prepared:
        """`reading` is the time that its envelope took."""
        if not servable.signature.outputs:
            raise takes_no_tensors(servable.id)
        servable.check_room(request.priority, request.stated_deadline)
        processor = call.processor(servable)
        cost = call.decoding_cost(servable, cost) if cost > _TINY_BYTES else cost
        meter, started = self._meter(request.model, request.version), perf_counter()
        feeds = await self.budget.run("decode", cost, partial(call.decode, servable))
        started = meter.passed(Stage.DECODE, started - reading)

        if processor is not None:
            feeds = await processor.preprocess(feeds)
            meter.passed(Stage.PREPROCESS, started)

        outputs = servable.signature.select_outputs(call.outputs)
        servable.signature.check(feeds)
        if (size := size_of(feeds)) > SMALL_BYTES:
            request.hold(size)
        return Prepared(call, servable, feeds, outputs, processor)

    async def run(self, request: RequestContext, prepared: Prepared) -> Reply:
        call, servable, feeds, outputs, processor = prepared
        started = perf_counter()
        results = await request.run(servable, feeds, outputs)
        self.offer_to_shadow(call, servable, feeds, results, started)
        return await self.respond(request, call, servable, results, processor)

    def offer_to_shadow(
        self, call: Call, servable: Servable, feeds: Tensors, results: Tensors, started: float
    ) -> None:
        entry = self._manager.entries.get(servable.id)
        report = entry.plan.traffic.report if entry and call.version is None else None
        if report and not servable.is_stateful and self._shadows.has_room(report):
            seconds = perf_counter() - started
            self._shadows.offer(servable.id, report, call.for_shadow(feeds, results), seconds)

    async def respond(
        self,
        request: RequestContext,
        call: Call,
        servable: Servable,
        results: Tensors,
        processor: Processor | None = None,
    ) -> Reply:
        """Postprocess and encode. Only then does a step of a sequence count."""
        if (size := size_of(results)) > self._limits.max_tensor_bytes:
            self._check_sizes(servable, results)
        if size > SMALL_BYTES:
            request.hold_instead(size)
        meter, started = self._meter(request.model, request.version), perf_counter()
        if processor is not None:
            results = await processor.postprocess(results)
            started = meter.passed(Stage.POSTPROCESS, started)
        reply = await self.budget.run("encode", size, partial(call.encode, servable, results))
        meter.passed(Stage.ENCODE, started)
        if (step := request.step) is not None:
            await step.claim()
            size = step.check_room()
            await request.confirm(reply)
            step.commit(size)
        return reply.in_pieces_if_long()

    def _check_sizes(self, servable: Servable, results: Tensors) -> None:
        for name, result in results.items():
            dtype = servable.signature.outputs[name].dtype
            elements = size_of({name: result}) // dtype.numpy.itemsize
            self._limits.check_tensor(name, getattr(result, "shape", [elements]), dtype)


def _only(what: str, named: list[Any]) -> str | None:
    names = [*{str(name): None for name in named if name is not None}]
    if len(names) > 1:
        raise InvalidRequest(f"the request names two {what}s: {quote(names[0])}, {quote(names[1])}")
    return names[0] if names else None


async def decompressed(request: RequestContext, body: Body, *, sniffs_gzip: bool = True) -> Body:
    headers = request.headers
    # Raw tensors can start with any bytes; no other body starts as gzip does.
    is_gzip = sniffs_gzip and body.startswith(GZIP_MAGIC) and HEADER_LENGTH not in headers
    if not (is_gzip or b"content-encoding" in headers):
        return body
    encoding = headers.get(b"content-encoding", b"gzip").decode("latin-1")
    body = await asyncio.to_thread(expand, bytes(body), encoding, request.admission.limits)
    request.hold(len(body))
    return body
