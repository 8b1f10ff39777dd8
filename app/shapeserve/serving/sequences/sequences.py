"""One worker's open sequences: their state, their limits, and the order of their steps."""

import asyncio
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from operator import attrgetter

from shapeserve.errors import InvalidState, NotFound, Overloaded, quote
from shapeserve.serving.lifecycle.base_entry import Period
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.pipelines.served_pipeline import ServedPipeline
from shapeserve.serving.sequences.claims import Claims
from shapeserve.serving.sequences.directory import Directory, Key
from shapeserve.serving.sequences.state import require_state_fits
from shapeserve.serving.servable import Lease, SequenceStep, Servable, State
from shapeserve.tensors.sizes import size_of

_SWEEP_SECONDS = 1.0
_IS_OVER = attrgetter("is_over")  # every step asks, and a generator is slower


def new_id() -> str:
    """For a sequence that its caller does not name. A model may take it as a 32-bit number."""
    return str(random.randrange(1, 1 << 31))


def was_unloaded(model: str) -> NotFound:
    return NotFound(f"model {model!r} or a step of it was unloaded, which ended its sequences")


def check_state_size(step: SequenceStep, max_state_bytes: int) -> int:
    size = 0 if step.end else sum(map(size_of, step.after.values()))
    require_state_fits(size, max_state_bytes)
    return size


class Sequence:
    """Its lease keeps it on one version. Without a `key`, only its opener can reach it."""

    def __init__(self, lease: Lease, key: Key | None, idle_seconds: float) -> None:
        self.lease, self.key, self.idle_seconds = lease, key, idle_seconds
        self.id = key[1] if key else new_id()
        self.state: State = {}
        self.size, self.expires_at = 0, math.inf
        self.has_started, self.is_open = False, True
        self.periods: list[Period] = []  # of its model, and of a pipeline's steps

    @property
    def is_served(self) -> bool:
        return not any(map(_IS_OVER, self.periods))


class Sequences:
    def __init__(self, manager: ModelManager, directory: Directory, claims: Claims) -> None:
        self._manager, self._settings = manager, manager.settings
        self.directory, self.claims = directory, claims
        self._named: dict[Key, Sequence] = {}
        self._queues: dict[Key, deque[asyncio.Future[None]]] = {}
        self._count = self._bytes = 0

    # The order of steps

    def enqueue(self, key: Key) -> asyncio.Future[None]:
        """It is done when the earlier steps have ended. Pass it to `dequeue` in any case."""
        queue, most = self._queues.setdefault(key, deque()), self._settings.max_queue
        if len(queue) > most:
            raise Overloaded(f"the sequence has {most} steps waiting already (--max-queue)")
        queue.append(turn := asyncio.get_running_loop().create_future())
        if len(queue) == 1:
            turn.set_result(None)
        return turn

    def dequeue(self, key: Key, turn: asyncio.Future[None]) -> None:
        (queue := self._queues[key]).remove(turn)
        if not queue:
            del self._queues[key]
        elif not queue[0].done():
            queue[0].set_result(None)

    # Their lives

    def find(self, key: Key) -> Sequence | None:
        if (sequence := self._named.get(key)) and self._has_lapsed(sequence, time.monotonic()):
            self.close(sequence)
            return None
        return sequence

    def idle(self, key: Key) -> Sequence | None:
        """If it is here, and no step of it runs or waits."""
        return None if key in self._queues else self.find(key)

    def unknown(self, key: Key) -> NotFound:
        model, id = key
        if (entry := self._manager.entry(model)).plan.unloaded:
            return was_unloaded(model)
        idle = f"{self._idle_seconds(entry.served):g} s" if entry.served else "too long"
        return NotFound(
            f"model {model!r} has no sequence {quote(id)} here: it was never started, has ended, "
            f"was idle for {idle}, was lost with its worker or in an unload, or is on another "
            "replica",
            hint="start again",
            sequence=id,
        )

    def open(self, lease: Lease, key: Key | None) -> Sequence:
        """It takes the lease over, even if it raises."""
        try:
            if self._count >= (most := self._settings.max_sequences):
                raise Overloaded(f"{most} sequences are open already (--max-sequences)")
            if key is not None and not self.directory.claim(key):
                raise InvalidState(f"another request is starting the sequence {quote(key[1])}")
        except Exception:
            lease.release()
            raise
        sequence = Sequence(lease, key, self._idle_seconds(lease.servable))
        sequence.periods = [*self._periods(lease.servable)]
        self._count += 1
        if key is not None:
            self._named[key] = sequence
        return sequence

    def close(self, sequence: Sequence) -> None:
        if not sequence.is_open:
            return
        self._count, self._bytes = self._count - 1, self._bytes - sequence.size
        sequence.is_open, sequence.state = False, {}
        sequence.lease.release()
        if sequence.key is not None:
            del self._named[sequence.key]
            self.directory.release(sequence.key)
            self.claims.release(sequence.key)

    def check_room(self, sequence: Sequence, step: SequenceStep) -> int:
        """The size of the next state, if that may be kept."""
        size = check_state_size(step, most := self._settings.max_state_bytes)
        if size > sequence.size and self._bytes - sequence.size + size > most:
            raise Overloaded(f"other sequences hold the {most} bytes allowed (--max-state-bytes)")
        return size

    def commit(self, sequence: Sequence, step: SequenceStep, size: int, lease: Lease) -> None:
        """`lease` is the step's, which is on another version if the step starts it again."""
        if step.end or not sequence.is_open:
            self.close(sequence)
            return
        if step.start:
            earlier, sequence.lease = sequence.lease, lease.renew()
            sequence.idle_seconds = self._idle_seconds(lease.servable)
            sequence.periods = [*self._periods(lease.servable)]
            earlier.release()
        self._bytes += size - sequence.size
        sequence.state, sequence.size, sequence.has_started = step.after, size, True

    def _periods(self, servable: Servable) -> Iterator[Period]:
        if entry := self._manager.entries.get(servable.id):
            yield entry.period
        for step in servable.steps if isinstance(servable, ServedPipeline) else ():
            yield from self._periods(step)

    def _idle_seconds(self, servable: Servable) -> float:
        """A pipeline that does not say lasts as long as the state of all its steps would."""
        steps = servable.steps if isinstance(servable, ServedPipeline) else ()
        of_steps = (self._idle_seconds(step) for step in steps if step.is_stateful)
        own = servable.settings.sequence_idle_seconds
        return own or min(of_steps, default=self._settings.sequence_idle_seconds)

    def _has_lapsed(self, sequence: Sequence, now: float) -> bool:
        return now > sequence.expires_at or not sequence.is_served

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sweeping = asyncio.create_task(self._keep_sweeping())
        try:
            async with self.claims.running(self._end):
                yield
        finally:
            sweeping.cancel()

    def _end(self, key: Key) -> None:
        if sequence := self._named.get(key):
            self.close(sequence)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for key, sequence in [*self._named.items()]:
                if key not in self._queues and self._has_lapsed(sequence, now):
                    self.close(sequence)
            self._manager.loader.metrics.meter("").set_sequences(self._count, self._bytes)
