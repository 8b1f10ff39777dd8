"""`request.models`, through which a `handle` hook runs models from its thread."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeVar

from shapeserve.errors import HookFailed, ShapeserveError, quote, suggest
from shapeserve.serving.hooks import RequestEnded
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.pipelines.running import in_step, outcome_of
from shapeserve.serving.rollouts.split import Caller
from shapeserve.serving.sequences.sequences import check_state_size, new_id
from shapeserve.serving.servable import (
    SMALL_BYTES,
    InnerRequest,
    Lease,
    RequestInfo,
    SequenceStep,
    Servable,
    State,
    run,
)
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of

T = TypeVar("T")

_AT_ONCE = 16  # of `run_many`: enough to fill a batch, and few enough to leave the queue to others


class _Request(RequestInfo, Caller, Protocol):
    pass


class Models:
    """By id. The request keeps each model's version from its first use until `close`."""

    def __init__(self, manager: ModelManager, request: _Request, own: Servable) -> None:
        self._manager, self._request, self._loop = manager, request, asyncio.get_running_loop()
        self._models = {own.id: HookModel(self, own, is_own=True)}
        self._leases: list[Lease] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def __getitem__(self, id: str) -> "HookModel":
        with self._lock:
            if (model := self._models.get(id)) is None:
                model = self._models[id] = HookModel(self, self._wait(partial(self._acquire, id)))
        return model

    def __contains__(self, id: object) -> bool:
        return id in self._manager.entries

    async def _acquire(self, id: str) -> Servable:
        if id not in self:
            hint = suggest(id, self._manager.entries, "models")
            raise HookFailed(
                f"handle asked for the unknown model {quote(id)}", hint=hint, hook="handle"
            )
        try:
            self._leases.append(lease := await self._manager.acquire(id, None, self._request))
        except ShapeserveError as error:
            raise in_step(error, id) from None
        return lease.servable

    def _wait(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Do it on the event loop."""

        async def tracked() -> T:
            if self._is_closed or (task := asyncio.current_task()) is None:
                raise asyncio.CancelledError
            self._tasks.add(task)
            try:
                return await work()
            finally:
                self._tasks.discard(task)

        if self._is_closed:
            raise RequestEnded
        try:
            return asyncio.run_coroutine_threadsafe(tracked(), self._loop).result()
        except concurrent.futures.CancelledError:
            raise RequestEnded from None

    def close(self) -> None:
        """Stop the runs under way, and refuse any more."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        while self._leases:
            self._leases.pop().release()
        for model in [*self._models.values()]:
            model._state = {}
        self._models = {}


class HookModel:
    """For a stateful model, the request is one sequence and each run is a step."""

    def __init__(self, models: Models, servable: Servable, *, is_own: bool = False) -> None:
        self.id, self.version, self.labels = servable.id, servable.version, dict(servable.labels)
        self._models, self._servable, self._request = models, servable, models._request
        self._settings = models._manager.settings
        # The request itself is counted under its own model.
        self._meter = (
            None if is_own else models._manager.loader.metrics.meter(self.id, self.version)
        )
        self._sequence_id = new_id()
        self._state: State = {}
        self._state_bytes, self._has_started, self._turn = 0, False, asyncio.Lock()

    def run(
        self,
        feeds: Any,
        outputs: Sequence[str] | None = None,
        *,
        start: bool = False,
        end: bool = False,
    ) -> Tensors:
        """Inputs by name, or the only input's tensor. `start` begins a stateful model afresh."""
        checked, names = self._checked(feeds, outputs)
        if self._servable.is_stateful:
            return self._models._wait(partial(self._step, checked, names, start, end))
        return self._models._wait(partial(self._run, None, checked, names))

    def run_many(self, feeds: Iterable[Any], outputs: Sequence[str] | None = None) -> list[Tensors]:
        """As `run` for each, but they wait together and so may share a batch."""
        if self._servable.is_stateful:
            return [self.run(each, outputs) for each in feeds]
        checked = [self._checked(each, outputs) for each in feeds]
        return self._models._wait(partial(self._run_many, checked))

    def _checked(
        self, given: Any, outputs: Sequence[str] | None
    ) -> tuple[Tensors, tuple[str, ...]]:
        signature, limits = self._servable.signature, self._settings.limits
        try:
            if not signature.outputs:
                raise HookFailed("a `handle` hook cannot be run from another", hook="handle")
            named = given if isinstance(given, Mapping) else {signature.only_input().name: given}
            signature.check(feeds := signature.convert(named))
            for name, value in feeds.items():
                if (spec := signature.inputs[name]).kind == "tensor":
                    limits.check_tensor(name, value.shape, spec.dtype)
            return feeds, signature.select_outputs(
                [outputs] if isinstance(outputs, str) else outputs
            )
        except ShapeserveError as error:
            raise in_step(error, self.id) from None

    async def _run(
        self, step: SequenceStep | None, feeds: Tensors, outputs: tuple[str, ...]
    ) -> Tensors:
        request, started, outcome = InnerRequest(self._request, step), perf_counter(), "abandoned"
        try:
            if (size := size_of(feeds)) > SMALL_BYTES:
                request.hold(size)
            results, outcome = await run(self._servable, request, feeds, outputs), "ok"
            return results
        except Exception as error:
            outcome = outcome_of(error)
            raise in_step(error, self.id) from None
        finally:
            request.let_go(request.held_bytes)
            if self._meter is not None:
                self._meter.answered(outcome, perf_counter() - started)

    async def _run_many(self, checked: list[tuple[Tensors, tuple[str, ...]]]) -> list[Tensors]:
        results: list[Tensors] = []
        for at in range(0, len(checked), _AT_ONCE):
            runs = [
                asyncio.create_task(self._run(None, *each)) for each in checked[at : at + _AT_ONCE]
            ]
            try:
                results += await asyncio.gather(*runs)
            finally:
                for task in runs:
                    task.cancel()
        return results

    async def _step(
        self, feeds: Tensors, outputs: tuple[str, ...], start: bool, end: bool
    ) -> Tensors:
        async with self._turn:
            start = start or not self._has_started
            step = SequenceStep(self._sequence_id, start, end, {} if start else self._state)
            results = await self._run(step, feeds, outputs)
            size = check_state_size(step, self._settings.max_state_bytes)
            self._request.hold(max(size - self._state_bytes, 0))
            self._state_bytes = max(size, self._state_bytes)
            self._state, self._has_started = {} if end else step.after, not end
            return results
