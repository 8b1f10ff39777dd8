"""What a scheduler needs from the part that forms and runs batches, of tensors or of texts."""

import time
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeAlias

from shapeserve.engine import RunControl
from shapeserve.errors import DeviceLost
from shapeserve.serving.scheduling.backlog import Waiter
from shapeserve.serving.scheduling.cost_model import CostModel
from shapeserve.serving.servable import Deliver, Outcome
from shapeserve.tensors.signature import Tensors

# A hop to a thread costs about this much, so cheaper runs always stay on the event loop.
HOP_SECONDS = 0.0003

RowShapes: TypeAlias = tuple[tuple[int, ...], ...]


class QueuedRequest(Waiter):
    """One request's checked feeds. `deliver` is None once nobody waits for the outcome."""

    __slots__ = ("deliver", "feeds", "id", "kind", "length", "outputs", "rows", "shapes")

    def __init__(
        self, id: bytes, priority: float, feeds: Tensors, outputs: tuple[str, ...], deliver: Deliver
    ) -> None:
        self.id, self.priority, self.feeds, self.outputs = id, priority, feeds, outputs
        self.deliver: Deliver | None = deliver
        self.queued_at = time.perf_counter()
        self.kind: Hashable = None  # requests of one kind cost the same for each row
        self.shapes: RowShapes = ()  # without the batch axis, if it may share a run with its kind
        self.rows = 1
        self.length: int | None = None  # if it may be padded

    @property
    def is_awaited(self) -> bool:
        return self.deliver is not None


# What to run; the requests that leave the queue for it; its rows; and its size for `CostModel`.
Batch: TypeAlias = tuple[list[QueuedRequest], list[QueuedRequest], int, int]
CostsOf: TypeAlias = Callable[[Hashable], CostModel]


class Batching(Protocol):
    on_cpu: bool
    cost_follows_shape: bool
    has_latency_session: bool

    @property
    def has_started(self) -> bool:
        """Whether requests that have left the queue need further runs."""

    def classify(self, request: QueuedRequest) -> None: ...

    def next_batch(
        self, waiting: Iterable[QueuedRequest], max_rows: int, costs_of: CostsOf, wide: bool
    ) -> Batch | None:
        """Called under the scheduler's lock. `wide` is the session with more threads."""

    def execute(
        self, batch: list[QueuedRequest], control: RunControl | None, wide: bool
    ) -> list[Outcome]: ...


def execute_halving(
    batch: list[QueuedRequest],
    control: RunControl | None,
    execute: Callable[[list[QueuedRequest]], list[Outcome]],
) -> list[Outcome]:
    """Halves a failing batch until the requests at fault have failed alone."""
    try:
        return execute(batch)
    except Exception as error:
        is_stopped = isinstance(error, DeviceLost) or (control is not None and control.stopped)
        if len(batch) == 1 or is_stopped:
            # Without the frames, which would keep the batch's arrays alive.
            error.__cause__ = error.__context__ = None
            return [error.with_traceback(None)] * len(batch)
    half = len(batch) // 2
    return [
        *execute_halving(batch[:half], control, execute),
        *execute_halving(batch[half:], control, execute),
    ]
