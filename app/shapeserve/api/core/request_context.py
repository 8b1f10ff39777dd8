"""One request as the handler sees it. ASGI, the fast path and gRPC each have a subclass."""

import itertools
import logging
import os
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import NamedTuple, Protocol

from shapeserve.api.auth import Auth, Peer
from shapeserve.api.core.replies import Headers, Reply
from shapeserve.errors import Overloaded, ShapeserveError, TooLarge
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.sequences.sequences import Sequence
from shapeserve.serving.servable import SMALL_BYTES, Lease, SequenceStep, Servable
from shapeserve.serving.shared_memory import Regions
from shapeserve.tensors.signature import Tensors
from shapeserve.wire import Body

log = logging.getLogger(__name__)

_RESERVE_BYTES = 64 << 20  # past the budget, so that large requests cannot starve small ones
TIMEOUT_HEADERS = {b"request-timeout": 1.0, b"x-envoy-expected-rq-timeout-ms": 0.001}

_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_NUMBER = re.compile(rb"\d{1,12}(\.\d{0,20})?")


def given_request_id(headers: dict[bytes, bytes]) -> bytes | None:
    given = headers.get(b"x-request-id")
    return given if given is not None and _REQUEST_ID.fullmatch(given) else None


class ClientGone(ShapeserveError):
    """There is nobody left to reply to."""

    code, status = "abandoned", 499

    def __init__(self) -> None:
        super().__init__("the client left")


class Target(NamedTuple):
    method: str
    path: str
    query: bytes = b""


class Admission:
    """What the requests of one worker share: the keys, the limits, and a budget of bytes."""

    def __init__(self, settings: Settings, auth: Auth) -> None:
        self.settings, self.limits, self.auth = settings, settings.limits, auth
        self.regions = Regions() if settings.shared_memory else None
        self.held_bytes, self.most_bytes = 0, settings.max_queue_bytes + _RESERVE_BYTES
        # For a transport that takes a stream's events however far behind their reader is.
        self.max_stream_bytes: int | None = None
        self.restart()

    def require_room(self) -> None:
        """For a request of any size."""
        if self.held_bytes > self.most_bytes:
            raise self.no_room()

    def no_room(self) -> Overloaded:
        limit = self.settings.max_queue_bytes
        return Overloaded(f"other requests hold the {limit} bytes allowed (--max-queue-bytes)")

    def restart(self) -> None:
        """Call in each worker, or forked workers would hand out the same ids."""
        self._prefix = os.urandom(6).hex().encode()
        self._numbers = itertools.count(1)

    def new_request_id(self) -> bytes:
        return b"%s-%x" % (self._prefix, next(self._numbers))


class Step(Protocol):
    async def claim(self) -> None: ...

    def check_room(self) -> int: ...

    def commit(self, size: int) -> None: ...

    def end(self) -> None: ...


class RequestContext(ABC):
    is_inference = False
    status = 0
    outcome = "ok"
    model = version = ""  # only ever set to ones that exist, since they label metrics
    route = ""  # the path's template
    priority = 0
    stated_deadline: float | None = None  # by `perf_counter`
    _held_bytes = 0
    _is_released = False
    lease: Lease | None = None
    on_release: Callable[[], None] | None = None
    on_envelope: Callable[[], None] | None = None  # from then on, its place in a sequence is fixed
    connection: Sequence | None = None  # on a WebSocket
    step: Step | None = None
    sequence: SequenceStep | None = None
    is_forwarded = False  # by another worker

    def __init__(
        self, admission: Admission, target: Target, headers: dict[bytes, bytes], peer: Peer
    ) -> None:
        self.started = time.perf_counter()
        self.id = given_request_id(headers) or admission.new_request_id()
        self.admission, self.target, self.headers, self.peer = admission, target, headers, peer

    @abstractmethod
    async def read_body(self) -> Body:
        """The whole body, as it was sent."""

    @abstractmethod
    def set_deadline(self, seconds: float) -> None:
        """From now on, give up when this time has passed or the client leaves."""

    @abstractmethod
    def run(
        self, servable: Servable, feeds: Tensors, outputs: tuple[str, ...]
    ) -> Awaitable[Tensors]:
        """Submit the feeds and wait. Giving up cancels the run."""

    async def confirm(self, reply: Reply) -> None:
        """Return if the reply to a step will go out, so that its state may be committed."""
        return

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def stated_timeout(self) -> float | None:
        """The seconds that the caller, or its proxy, says that it will wait."""
        for name, unit in TIMEOUT_HEADERS.items():
            if (value := self.headers.get(name)) and _NUMBER.fullmatch(value):
                return float(value) * unit or None
        return None

    def require_user(self) -> None:
        self.admission.auth.require_user(self.headers)

    def require_admin(self) -> None:
        self.admission.auth.require_admin(self.headers, self.peer)

    def use(self, lease: Lease) -> Servable:
        self.lease, servable = lease, lease.servable
        self.model, self.version = servable.id, servable.version
        return servable

    @cached_property
    def routing_key(self) -> bytes:
        """A request may be routed twice, as when it has no template, and must go the same way."""
        return self.headers.get(b"x-routing-key") or random.randbytes(8)

    @property
    def version_header(self) -> Headers:
        return () if self.lease is None else ((b"x-model-version", self.version.encode()),)

    def hold(self, size: int) -> None:
        """Count bytes against the worker's budget until this request ends."""
        if self._is_released:  # a run may outlast its request
            return
        self._check_room(size)
        self._held_bytes += size
        self.admission.held_bytes += size

    def let_go(self, size: int) -> None:
        """Stop counting some of what `hold` has."""
        size = min(size, self._held_bytes)
        self._held_bytes -= size
        self.admission.held_bytes -= size

    def hold_instead(self, size: int) -> None:
        """Count the results in place of the body and the inputs, until the reply is sent."""
        admission = self.admission
        others = admission.held_bytes - self._held_bytes
        if others > SMALL_BYTES and others + size > admission.settings.max_queue_bytes:
            raise admission.no_room()
        admission.held_bytes, self._held_bytes = others + size, size

    def release(self) -> None:
        """Give back the bytes, the lease and all else that the request holds."""
        self._is_released = True
        if self._held_bytes:
            self.admission.held_bytes -= self._held_bytes
            self._held_bytes = 0
        if self.step is not None:
            self.step.end()
        if self.lease is not None:
            self.lease.release()
            self.lease = None
        if self.on_release is not None:
            self.on_release()
            self.on_release = None

    def fail(self, error: Exception) -> ShapeserveError:
        """Record a failure, and return what to tell the caller. Every exception ends here."""
        if self.step is not None:
            self.step.end()
        if isinstance(error, MemoryError):
            error = Overloaded("the server has no memory to spare for this request")
        if not isinstance(error, ShapeserveError):
            id = self.id.decode()
            log.error("request %s hit a bug", id, exc_info=error)
            error = ShapeserveError(f"internal error; the server's log has it as request {id}")
        self.outcome, self.status = error.code, error.status
        return error.with_traceback(None)  # or its frames would keep the tensors alive in a cycle

    def _check_room(self, size: int) -> None:
        if self._held_bytes + size <= SMALL_BYTES:
            return
        limit = self.admission.settings.max_queue_bytes
        if self._held_bytes + size > limit:
            raise TooLarge(f"the request needs over {limit} bytes (--max-queue-bytes)", limit=limit)
        if self.admission.held_bytes + size > limit:
            raise self.admission.no_room()
