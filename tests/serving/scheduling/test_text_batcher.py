"""Which texts share a run, with no engine and no clock."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shapeserve.serving.scheduling.batching import QueuedRequest
from shapeserve.serving.scheduling.cost_model import CostModel
from shapeserve.serving.scheduling.text_batcher import RESULTS, TEXTS, TextBatcher


class Queue:
    """Its model answers a text with that text's own number."""

    def __init__(self, merging="right"):
        self.runs, self.waiting, self.answers, self._numbers = [], [], {}, 0
        program = SimpleNamespace(
            engine=SimpleNamespace(device=SimpleNamespace(is_cpu=True)),
            description=SimpleNamespace(fixed_length=None),
            merging=merging,
            is_packed=True,
            run=self._run,
        )
        self.batcher = TextBatcher(SimpleNamespace(program=program, latency_program=None), 1)

    def _run(self, texts, control):
        if any(text[0, 0] < 0 for text in texts):
            raise ValueError("a bad text")
        self.runs.append([text.shape[1] for text in texts])
        return np.array([[text[0, 0]] for text in texts])

    def submit(self, name, lengths, sign=1):
        numbers = [self._numbers + 1 + at for at in range(len(lengths))]
        self._numbers += len(lengths)
        texts = [np.full((3, n), sign * number) for n, number in zip(lengths, numbers, strict=True)]
        request = QueuedRequest(
            b"", 0, {TEXTS: texts}, (), lambda got: self.answers.update({name: got})
        )
        self.batcher.classify(request)
        self.waiting.append(request)
        return request, numbers

    def run(self):
        if batch := self.batcher.next_batch(self.waiting, 64, lambda kind: CostModel(), False):
            parts, taken, _, _ = batch
            self.waiting = [request for request in self.waiting if request not in taken]
            for part, outcome in zip(parts, self.batcher.execute(parts, None, False), strict=True):
                part.deliver(outcome)
        return bool(batch)


LENGTHS = st.lists(st.integers(1, 20) | st.integers(1, 512), min_size=1, max_size=40)


@given(
    st.lists(st.tuples(LENGTHS, st.integers(0, 3)), max_size=12),
    st.sampled_from(["right", "equal", "alone"]),
)
def test_each_text_runs_once_and_its_row_goes_back_to_its_place(arrivals, merging):
    queue, expected = Queue(merging), {}
    for name, (lengths, runs) in enumerate(arrivals):
        expected[name] = queue.submit(name, lengths)[1]
        for _ in range(runs):
            queue.run()
    while queue.run():
        pass

    assert {name: got[RESULTS].ravel().tolist() for name, got in queue.answers.items()} == expected
    assert sum(map(len, queue.runs)) == sum(map(len, expected.values()))
    for run in (run for run in queue.runs if len(run) > 1):
        assert merging != "alone"
        assert sum(run) <= 320
        assert len(set(run)) == 1 or (merging == "right" and max(run) <= 256)


def test_a_query_is_next_however_many_bulk_requests_wait():
    queue = Queue()
    for name in range(10):
        queue.submit(name, [100] * 50)
    queue.run()

    queue.submit("query", [12])
    queue.run()

    assert [*queue.answers] == ["query"]


def test_a_stream_of_queries_leaves_a_bulk_request_every_second_run():
    queue = Queue()
    queue.submit("bulk", [300] * 10)

    for turn in range(19):
        queue.run()
        for each in range(40):
            queue.submit((turn, each), [10])

    assert "bulk" in queue.answers


def test_a_stream_of_queries_does_not_leave_a_few_passages_behind_a_bulk_request():
    queue = Queue()
    queue.submit("bulk", [200] * 1000)
    queue.run()
    queue.submit("few", [180] * 4)

    for turn in range(16):
        queue.run()
        queue.submit(turn, [10])

    assert "few" in queue.answers


def test_the_rest_of_a_request_is_dropped_when_its_caller_leaves():
    queue = Queue()
    request, _ = queue.submit("bulk", [300] * 10)
    queue.run()

    request.deliver = None

    assert (queue.run(), queue.batcher.has_started) == (False, False)


def test_a_text_that_fails_a_run_fails_only_its_own_request():
    queue = Queue()
    for name, sign in ("before", 1), ("bad", -1), ("after", 1):
        queue.submit(name, [5, 6], sign)

    queue.run()

    failed = {name: isinstance(got, Exception) for name, got in queue.answers.items()}
    assert failed == {"before": False, "bad": True, "after": False}
