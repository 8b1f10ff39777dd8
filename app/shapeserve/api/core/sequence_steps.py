"""A request as one step of a sequence: its turn, its version, and the commit of its state."""

import asyncio
import time

from shapeserve.api.auth import why_not_direct
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SequenceOptions
from shapeserve.errors import InvalidRequest, InvalidState, quote
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.sequences.directory import Key
from shapeserve.serving.sequences.sequences import Sequence, Sequences, new_id
from shapeserve.serving.servable import SequenceStep, Servable

_NEXT = SequenceOptions(None, start=False, end=False)


class PendingStep:
    """It holds the sequence's turn until `end`. Without a `commit`, the state stays as it was."""

    _has_claimed = False

    def __init__(
        self,
        manager: ModelManager,
        sequences: Sequences,
        request: RequestContext,
        model: str | None,
        options: SequenceOptions | None,
    ) -> None:
        self._manager, self._sequences, self._request = manager, sequences, request
        self._model, self._options = model, options or _NEXT
        self._sequence: Sequence | None = request.connection
        self._place: tuple[Key, asyncio.Future[None]] | None = None
        id, start, end = self._options
        if self._sequence is not None:
            if id is not None:
                raise InvalidRequest("the connection is the sequence, so a message names no id")
        elif id is not None:
            key = manager.entry(model).plan.id, id
            self._place = key, sequences.enqueue(key)
        elif not (start and end):
            raise InvalidRequest("a sequence needs an id, unless one request starts and ends it")

    async def wait_for_turn(self) -> int | None:
        """Gives the slot of the worker that has the sequence, if that is another."""
        if self._place is None:
            return None
        key, turn = self._place
        await turn
        self._sequence = self._sequences.find(key)
        return None if self._sequence else self._sequences.directory.other_owner(key)

    async def begin(self, version: str | None) -> Servable:
        """Take the request's lease, and give it the state."""
        request, sequence, (id, start, end) = self._request, self._sequence, self._options
        if sequence is not None and not (start and self._place):
            servable = request.use(sequence.lease.renew())
            _require_version(servable, version)
        elif start or self._place is None:
            servable = request.use(await self._manager.acquire(self._model, version, request))
            _require_stateful(servable)
            if sequence is None and self._place and request.lease and not end:
                _require_ids_taken(request)
                sequence = self._sequences.open(request.lease.renew(), self._place[0])
                self._sequence = sequence
        else:
            if not self._manager.entry(self._model).is_stateful:
                _require_stateful(
                    await asyncio.create_task(self._manager.get(self._model, version))
                )
            raise self._sequences.unknown(self._place[0])
        start = start or not (sequence and sequence.has_started)
        before = sequence.state if sequence and not start else {}
        request.sequence = SequenceStep(
            sequence.id if sequence else id or new_id(), start, end, before
        )
        return servable

    def begin_at_once(self, sequence: Sequence) -> None:
        """For a sequence that has started, and that no other step holds."""
        self._sequence, request = sequence, self._request
        request.use(sequence.lease.renew())
        request.step, request.sequence = (
            self,
            SequenceStep(sequence.id, False, False, sequence.state),
        )

    async def claim(self) -> None:
        """Only a start that has run takes its id from another replica."""
        # One that was closed as it ran has gone to a later start, on another replica.
        if self._place and self._options.start and (not self._sequence or self._sequence.is_open):
            self.check_room()
            self._has_claimed = True
            await self._sequences.claims.take(self._place[0])

    def check_room(self) -> int:
        sequence, step = self._sequence, self._request.sequence
        return self._sequences.check_room(sequence, step) if sequence and step else 0

    def commit(self, size: int) -> None:
        request = self._request
        if self._sequence and request.sequence and request.lease:
            self._sequences.commit(self._sequence, request.sequence, size, request.lease)
        self.end()

    def end(self) -> None:
        self._request.step = self._request.sequence = None
        if self._place is None:
            return
        if (sequence := self._sequence) is not None:
            sequence.expires_at = time.monotonic() + sequence.idle_seconds
            if not sequence.has_started:
                self._sequences.close(sequence)
        if self._has_claimed and not (sequence and sequence.is_open):
            self._sequences.claims.release(self._place[0])
        self._sequences.dequeue(*self._place)


def _require_ids_taken(request: RequestContext) -> None:
    """A load balancer may hide replicas that this one cannot know of, with the same id open."""
    stream = "open the WebSocket at the model's /stream, as Client.stream does"
    if (are_taken := request.admission.settings.sequence_ids) is False:
        raise InvalidState(
            "this server takes no sequence ids, since other replicas could not learn of them "
            "(--no-sequence-ids)",
            hint=stream,
        )
    if are_taken is None and (reason := why_not_direct(request.headers, request.peer)):
        raise InvalidState(
            f"{reason}, so the sequence's id may be open on another replica too",
            hint="if this is the only server, or all share one writable state folder, start it "
            f"with --sequence-ids; or {stream}",
        )


def _require_stateful(servable: Servable) -> None:
    if not servable.is_stateful:
        raise InvalidRequest(
            f"model {servable.id!r} keeps no state, so a request belongs to no sequence",
            hint="name it under [state] in its settings file, or pass it as inputs and outputs",
        )


def _require_version(servable: Servable, version: str | None) -> None:
    if version not in (None, servable.version):
        raise InvalidState(
            f"the sequence stays on version {servable.version}, and the request names "
            f"{quote(version)}"
        )
