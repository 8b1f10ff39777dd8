"""Form batches of texts, and not of requests: split the large, and merge across callers.

A request's texts go longest first, so those of a run are alike in length. A short request overtakes
those under way, which get at least every second run: the oldest and the shortest in turn.
"""

from collections.abc import Iterable
from functools import partial
from itertools import accumulate, chain, islice

import numpy as np

from shapeserve.engine import RunControl
from shapeserve.serving.scheduling.batching import Batch, CostsOf, QueuedRequest, execute_halving
from shapeserve.serving.servable import Outcome
from shapeserve.tasks.text.model import TextModel
from shapeserve.tasks.text.program import MAX_PADDED_LENGTH, Tokens
from shapeserve.tensors.dtypes import Array

TEXTS, RESULTS = "texts", "results"

# With fewer, reading the weights takes much of a run. With more, others wait longer for no gain.
_TOKENS_A_THREAD = 320
_RUN_SECONDS = 0.025  # a device that is done sooner takes more
_MAX_TOKENS = 16_384
# A run may have as much padding as costs what a second run would, and a share of its tokens more.
_PADDING_OF_A_RUN, _PADDING_SHARE = 12, 0.04
_PACKED_SAVING = 5  # packed, padding costs only its part in attention
_MOST_CANDIDATES = 64


class _Progress:
    """A request whose texts are being run."""

    def __init__(self, request: QueuedRequest) -> None:
        self.request = request
        self.texts: list[Tokens] = request.feeds[TEXTS]
        lengths = [text.shape[1] for text in self.texts]
        self.left = sorted(range(len(lengths)), key=lengths.__getitem__)  # taken from the end
        self.tokens_left, self._unanswered = sum(lengths), len(lengths)
        self._results: Array | None = None

    @property
    def next_length(self) -> int:
        return len(self.texts[self.left[-1]][0])

    def take(self) -> int:
        """The place of its longest text that has not run."""
        self.tokens_left -= self.next_length
        return self.left.pop()

    def receive(self, places: list[int], outcome: Outcome) -> None:
        if (deliver := self.request.deliver) is None:
            return
        if len(self.texts) > 1 and not isinstance(outcome, Exception):
            if self._results is None:
                self._results = np.empty((len(self.texts), outcome[RESULTS].shape[1]), np.float32)
            self._results[places] = outcome[RESULTS]
            self._unanswered -= len(places)
            if self._unanswered:
                return
            outcome = {RESULTS: self._results}
        self.request.deliver = None
        deliver(outcome)


class _Part(QueuedRequest):
    """One request's texts in one run."""

    __slots__ = ("_whole",)

    def __init__(self, progress: _Progress, places: list[int]) -> None:
        self._whole = whole = progress.request
        feeds = {TEXTS: [progress.texts[at] for at in places]}
        deliver = partial(progress.receive, places)
        super().__init__(whole.id, whole.priority, feeds, whole.outputs, deliver)
        self.kind, self.rows = TEXTS, len(places)

    @property
    def is_awaited(self) -> bool:
        return self._whole.is_awaited


class TextBatcher:
    cost_follows_shape = True

    def __init__(self, model: TextModel, threads: int) -> None:
        self._program, self._latency_program = model.program, model.latency_program
        self.on_cpu = model.program.engine.device.is_cpu
        self.has_latency_session = model.latency_program is not None
        self._least_tokens = _TOKENS_A_THREAD * threads
        self._saving = _PACKED_SAVING if model.program.is_packed else 1
        self._fixed_length = model.program.description.fixed_length
        self._started: list[_Progress] = []  # oldest first
        self._was_overtaken = self._oldest_led = False

    @property
    def has_started(self) -> bool:
        return bool(self._started)

    def classify(self, request: QueuedRequest) -> None:
        request.length = sum([text.shape[1] for text in request.feeds[TEXTS]])

    def next_batch(
        self, waiting: Iterable[QueuedRequest], max_rows: int, costs_of: CostsOf, wide: bool
    ) -> Batch | None:
        self._started = [each for each in self._started if each.request.is_awaited]
        budget = min(
            max(self._least_tokens, costs_of(TEXTS).rows_within(_RUN_SECONDS)), _MAX_TOKENS
        )
        max_rows = 1 if self._program.merging == "alone" else max_rows
        parts: dict[_Progress, list[int]] = {}
        lengths: list[int] = []
        if not (order := self._in_order(list(waiting), budget)):
            return None
        first, *others = order
        # The others fill the run, those nearest in length first.
        near = first.next_length
        for progress in first, *sorted(others, key=lambda other: abs(other.next_length - near)):
            while progress.left and len(lengths) < max_rows:
                length = self._fixed_length or progress.next_length
                if lengths and not self._fits(length, lengths, budget):
                    break
                parts.setdefault(progress, []).append(progress.take())
                lengths.append(length)
        self._was_overtaken = bool(self._started) and first not in self._started
        if not self._was_overtaken:
            self._oldest_led = first not in self._started[1:]
        new = [progress for progress in parts if progress not in self._started]
        self._started = [progress for progress in (*self._started, *new) if progress.left]
        batch: list[QueuedRequest] = [_Part(*part) for part in parts.items()]
        return batch, [progress.request for progress in new], len(lengths), sum(lengths)

    def _in_order(self, waiting: list[QueuedRequest], budget: float) -> list[_Progress]:
        """Those that may be in the next run. The first leads it."""
        started = self._started
        if not started:
            leader = waiting[:1]
        else:
            least = min(progress.tokens_left for progress in started)
            leader = [request for request in waiting if 2 * (request.length or 0) < least][:1]
        # Only the short fill a run, so that few requests are ever under way at once.
        fillers = (r for r in waiting if r not in leader and (r.length or 0) <= budget)
        new = [*map(_Progress, islice(chain(leader, fillers), _MOST_CANDIDATES))]
        if leader and not self._was_overtaken:
            return new + started
        return (started[::-1] if self._oldest_led else started) + new

    def _fits(self, length: int, lengths: list[int], budget: float) -> bool:
        tokens, longest = sum(lengths) + length, max(length, *lengths)
        padding = longest * (len(lengths) + 1) - tokens
        may_pad = self._program.merging != "equal" and longest <= MAX_PADDED_LENGTH
        most_padding = may_pad * self._saving * (_PADDING_OF_A_RUN + _PADDING_SHARE * tokens)
        return tokens <= budget and padding <= most_padding

    def execute(
        self, batch: list[QueuedRequest], control: RunControl | None, wide: bool
    ) -> list[Outcome]:
        program = (wide and self._latency_program) or self._program

        def run(parts: list[QueuedRequest]) -> list[Outcome]:
            rows = program.run([text for part in parts for text in part.feeds[TEXTS]], control)
            ends = accumulate(part.rows for part in parts)
            return [{RESULTS: rows[end - p.rows : end]} for p, end in zip(parts, ends, strict=True)]

        return execute_halving(batch, control, run)
