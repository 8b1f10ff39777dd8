"""What the request handler runs: a model's version, with or without state, or a pipeline."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeAlias

from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.hooks import Hooks
from shapeserve.tensors.signature import Signature, Tensors

SMALL_BYTES = 64 << 10  # a request within this counts only through its connection

Outcome: TypeAlias = Tensors | Exception
Deliver: TypeAlias = Callable[[Outcome], None]
Cancel: TypeAlias = Callable[[], None]
State: TypeAlias = dict[tuple[int, ...], Tensors]  # by a model's place in nested pipelines


@dataclass(slots=True)
class SequenceStep:
    """A run reads the state `before` and writes the state `after`, so a failure changes nothing."""

    id: str
    start: bool
    end: bool
    before: State = field(default_factory=dict)
    after: State = field(default_factory=dict)
    place: tuple[int, ...] = ()


class RequestInfo(Protocol):
    id: bytes
    priority: int  # 1 is the highest, and 0 the model's default
    stated_deadline: float | None  # the caller's own, by `perf_counter`
    sequence: SequenceStep | None

    def hold(self, size: int) -> None:
        """Count bytes against the worker's budget until the request ends. Raises if it is full."""

    def let_go(self, size: int) -> None: ...


class InnerRequest:
    """A run on behalf of another request, with a sequence of its own."""

    def __init__(self, outer: RequestInfo, sequence: SequenceStep | None) -> None:
        self.id, self.priority, self.sequence = outer.id, outer.priority, sequence
        self.stated_deadline, self._outer = outer.stated_deadline, outer
        self.held_bytes = 0

    def hold(self, size: int) -> None:
        self._outer.hold(size)
        self.held_bytes += size

    def let_go(self, size: int) -> None:
        self._outer.let_go(size)
        self.held_bytes -= size


class OwnRequest:
    """A run for the server's own purposes, whose size is bounded in another way."""

    priority = 0
    stated_deadline: float | None = None

    def __init__(self, id: bytes, sequence: SequenceStep | None = None) -> None:
        self.id, self.sequence = id, sequence

    def hold(self, size: int) -> None:
        return

    def let_go(self, size: int) -> None:
        return


class Servable(Protocol):
    """Anything with a signature that turns tensors into tensors."""

    id: str
    version: str
    signature: Signature
    settings: ModelSettings
    labels: Mapping[str, Sequence[str] | Sequence[int]]  # of classes, by output
    hooks: Hooks | None
    is_stateful: bool  # then each request needs a `sequence`

    def check_room(self, priority: int, stated_deadline: float | None) -> None:
        """Raise `Overloaded` if a request would be refused now."""

    def submit(
        self,
        request: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        *,
        alone: bool = False,
    ) -> Cancel:
        """Run feeds that fit the signature. `deliver` is called on the loop, and must not raise.

        `alone` says that no other request is expected soon. Then `deliver` may be called before
        this returns.
        """


class Lease(Protocol):
    """Keeps a servable loaded, even if another version has replaced it. Release it once."""

    @property
    def servable(self) -> Servable: ...

    def renew(self) -> "Lease":
        """Another lease on the same servable."""

    def release(self) -> None: ...


async def run(
    servable: Servable, request: RequestInfo, feeds: Tensors, outputs: tuple[str, ...]
) -> Tensors:
    """Submit the feeds and wait. Cancelling the wait cancels the run."""
    future: asyncio.Future[Tensors] = asyncio.get_running_loop().create_future()
    cancel = servable.submit(request, feeds, outputs, partial(_settle, future))
    try:
        return await future
    except asyncio.CancelledError:
        cancel()
        raise


def _settle(future: asyncio.Future[Tensors], outcome: Outcome) -> None:
    if future.done():  # cancelled, and its task has not yet had its turn to cancel the run
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
