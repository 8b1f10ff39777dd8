"""Run copies of answered requests on a shadow version, in the time that real requests leave.

Copies run one at a time and off the event loop. One starts only in a pause between real runs, and
is stopped when the next begins. Brief runs leave no pause to go by, so there is a budget of time.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from shapeserve.errors import DeadlineExceeded, Overloaded, ShapeserveError
from shapeserve.host import TimeShare
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.rollouts.reports import Report, ReportFile
from shapeserve.serving.scheduling.contention import Contention
from shapeserve.serving.servable import Outcome, OwnRequest, Servable
from shapeserve.tensors.difference import add_up, compare_labels, compare_outputs
from shapeserve.tensors.signature import Tensors
from shapeserve.tensors.sizes import size_of

_MAX_WAITING, _MAX_BYTES, _MAX_COPY_BYTES = 64, 64 << 20, 8 << 20
_PAUSE_SECONDS = 0.005
_SHARE_OF_TIME, _BURST_SECONDS = 0.05, 1.0
_ATTEMPTS = 3
_WRITE_SECONDS = 0.25


def same_tensors(shadow: ServedModel, feeds: Tensors) -> tuple[Servable, Tensors]:
    return shadow, shadow.signature.convert(feeds)


def _labels(model: ServedModel) -> Mapping[str, Sequence[object]]:
    summary = model.loaded.summary
    task = summary.text or (summary.image and summary.image.classifier)
    return {**model.labels, "labels": task.labels} if task else model.labels


class Answered(NamedTuple):
    """A request, or the first part of a large one, and its results."""

    feeds: Tensors
    results: Tensors
    # What runs it in the shadow's place, and on which feeds. It may block. None skips the copy.
    retarget: Callable[[ServedModel, Tensors], tuple[Servable, Tensors] | None] = same_tensors
    share: float = 1.0  # of the request


@dataclass
class _Copy:
    model: str
    report: str
    answered: Answered
    seconds: float  # that the real run took, with its wait
    size: int
    attempts: int = 0


class Shadows:
    """One for each worker."""

    def __init__(self, manager: ModelManager, contention: Contention) -> None:
        self._manager, self._contention = manager, contention
        self._waiting, self._bytes = deque[_Copy](), 0
        self._files: dict[str, ReportFile] = {}
        self._time = TimeShare(_SHARE_OF_TIME, _BURST_SECONDS)
        self._has_copies, self._has_news = asyncio.Event(), asyncio.Event()
        self._writing = asyncio.Lock()

    def has_room(self, report: str) -> bool:
        """If not, the copy counts as skipped."""
        if is_full := len(self._waiting) >= _MAX_WAITING:
            self._file(report).turned_away += 1
        return not is_full

    def offer(self, model: str, report: str, answered: Answered, seconds: float) -> None:
        """Quick, since the real reply waits."""
        size = size_of(answered.feeds) + size_of(answered.results)
        if size > min(_MAX_COPY_BYTES, _MAX_BYTES - self._bytes):
            self._file(report).turned_away += 1
            return
        # A hook may change them, and a caller its shared memory.
        feeds, results = copy.deepcopy((answered.feeds, answered.results))
        answered = answered._replace(feeds=feeds, results=results)
        self._waiting.append(_Copy(model, report, answered, seconds * answered.share, size))
        self._bytes += size
        self._has_copies.set()

    async def keep_running(self) -> None:
        while await self._has_copies.wait():
            while self._time.is_spent or self._contention.idle_seconds() < _PAUSE_SECONDS:
                await asyncio.sleep(_PAUSE_SECONDS)
            with self._time.spending():
                news = await self._try(self._waiting[0])
            if news is not None:
                self._file(self._waiting[0].report).report += news
                self._bytes -= self._waiting.popleft().size
            if not self._waiting:
                self._has_copies.clear()

    async def keep_writing(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            await self.write()
            await asyncio.sleep(_WRITE_SECONDS)

    async def write(self) -> None:
        async with self._writing:
            wanted = self._manager.state.reports()
            self._files = {name: file for name, file in self._files.items() if name in wanted}
            for file in [*self._files.values()]:
                await asyncio.to_thread(file.write)

    def _file(self, report: str) -> ReportFile:
        if report not in self._files:
            self._files[report] = ReportFile(self._manager.store.report_folder(report))
        self._has_news.set()
        return self._files[report]

    async def _try(self, waiting: _Copy) -> Report | None:
        """None if it gave way to a real run, and should be tried again."""
        entry, answered = self._manager.entries.get(waiting.model), waiting.answered
        is_wanted = entry and entry.plan.traffic.report == waiting.report
        if not (
            isinstance(entry, ModelEntry)
            and is_wanted
            and (shadow := entry.others.shadow(entry.plan))
        ):
            return Report(skipped=1)
        try:
            if not (found := await asyncio.to_thread(answered.retarget, shadow, answered.feeds)):
                return Report(skipped=1)
            started, waiting.attempts = perf_counter(), waiting.attempts + 1
            if (results := await self._run(*found, [*answered.results])) is None:
                return Report(skipped=1) if waiting.attempts == _ATTEMPTS else None
            seconds = perf_counter() - started
            outputs = await asyncio.to_thread(compare_outputs, answered.results, results)
            if entry.served:
                outputs = add_up(outputs, compare_labels(_labels(entry.served), _labels(shadow)))
        except Overloaded:
            return Report(skipped=1)
        except Exception as error:
            known = error if isinstance(error, ShapeserveError) else ShapeserveError
            return Report(errors={known.code: 1})
        return Report(
            compared=1, serving_seconds=waiting.seconds, shadow_seconds=seconds, outputs=outputs
        )

    async def _run(self, servable: Servable, feeds: Tensors, names: list[str]) -> Tensors | None:
        loop, outcomes, ended = asyncio.get_running_loop(), list[Outcome](), asyncio.Event()

        def deliver(outcome: Outcome) -> None:
            outcomes.append(outcome)
            ended.set()

        def give_way() -> None:
            cancel()
            loop.call_soon_threadsafe(ended.set)

        outputs = servable.signature.select_outputs(names)
        servable.signature.check(feeds)
        if not self._contention.idle_seconds():
            return None
        cancel = servable.submit(OwnRequest(b"shadow"), feeds, outputs, deliver)
        self._contention.on_run = give_way
        try:
            async with asyncio.timeout(self._manager.settings.timeout_seconds):
                await ended.wait()
        except TimeoutError:
            raise DeadlineExceeded("the shadow did not answer in time") from None
        finally:
            self._contention.on_run = None
            cancel()
        if isinstance(outcome := next(iter(outcomes), None), Exception):
            raise outcome
        return outcome
