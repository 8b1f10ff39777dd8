"""The scheduler's decisions, on real graphs and with no server."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from shapeserve import errors
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import BufferReader
from shapeserve.runtime.context import Context
from shapeserve.runtime.footprint import Footprint
from shapeserve.runtime.program import Program
from shapeserve.serving.metrics.shared import Metrics
from shapeserve.serving.scheduling import batcher, scheduler
from shapeserve.serving.scheduling.batcher import Batcher
from shapeserve.serving.scheduling.contention import Contention
from shapeserve.serving.scheduling.scheduler import QueueLimits, Scheduler, Supervision
from shapeserve.serving.supervision.watchdog import Watchdog
from shapeserve.serving.supervision.worker_status import WorkerStatus
from tests.support.graphs import DIVIDE, SLOW, scale

GIB = 1 << 30
REQUEST = SimpleNamespace(id=b"id", priority=0, stated_deadline=None)


class Recording(Batcher):
    """Notes the requests of each run, by their first elements, and whether it left the loop."""

    def __init__(self, model):
        program = Program.load(ModelFile(BufferReader(model)), Context(threads=1))
        super().__init__(
            program,
            None,
            program.judge_batching(program.find_sample()),
            None,
            Footprint(program, GIB, GIB),
        )
        self.program, self.runs, self.threads = program, [], []

    def execute(self, batch, control, wide):
        self.runs.append([next(iter(r.feeds.values())).flat[0] for r in batch])
        self.threads.append(threading.current_thread() is not threading.main_thread())
        return super().execute(batch, control, wide)


class Queue:
    def __init__(self, model, max_batch_size=64, max_queue=100):
        self.batcher, self.metrics = Recording(model), Metrics()
        limits, meter = QueueLimits(max_batch_size, max_queue), self.metrics.meter("m", "1")
        self.watchdog = Watchdog(WorkerStatus(), GIB)
        supervision = Supervision(self.watchdog, "m", b"")
        self.scheduler = Scheduler(self.batcher, limits, meter, Contention(), supervision)

    def submit(self, *, alone=False, **feeds):
        future = asyncio.get_running_loop().create_future()
        outputs = tuple(self.batcher.program.signature.outputs)
        cancel = self.scheduler.submit(REQUEST, feeds, outputs, future.set_result, alone=alone)
        return future, cancel

    async def run(self, *requests):
        return await asyncio.gather(*(self.submit(**feeds)[0] for feeds in requests))

    async def warm_up(self, feeds):
        """A shape's first run has no measured cost, so it goes alone and to a thread."""
        await self.run(feeds)
        self.batcher.runs.clear()
        self.batcher.threads.clear()


def rows(number, count=1, width=2):
    return {"x": np.full((count, width), number, np.float32)}


@pytest.fixture(autouse=True)
def any_run_is_brief(monkeypatch):
    """So that no decision here depends on how fast this machine is."""
    monkeypatch.setattr(scheduler, "HOP_SECONDS", 100)
    monkeypatch.setattr(batcher, "HOP_SECONDS", 100)
    monkeypatch.setattr(batcher, "_BATCH_SECONDS", 100)


def test_the_oldest_requests_of_one_shape_share_a_run_up_to_the_limit():
    async def main():
        queue = Queue(scale(2), max_batch_size=4)
        await queue.warm_up(rows(0))
        requests = [rows(1), rows(2, width=3), rows(3, count=2), rows(4, count=2), rows(5)]
        return requests, await queue.run(*requests), queue.batcher.runs

    requests, results, runs = asyncio.run(main())

    assert runs == [[1, 3, 5], [2], [4]]
    for request, result in zip(requests, results, strict=True):
        np.testing.assert_array_equal(result["y"], 2 * request["x"])


def test_a_request_that_fails_a_batch_fails_alone():
    def division(a, b):
        return {"a": np.int64([a]), "b": np.int64([b])}

    async def main():
        queue = Queue(DIVIDE)
        await queue.warm_up(division(1, 1))
        return await queue.run(division(8, 2), division(1, 0), division(9, 3))

    first, failure, last = asyncio.run(main())

    assert (first["y"].item(), type(failure), last["y"].item()) == (4, errors.InferenceFailed, 3)


def test_only_a_lone_request_of_a_measured_shape_skips_the_queue():
    async def main():
        queue = Queue(scale(2))
        first, _ = queue.submit(alone=True, **rows(0))
        assert not first.done()
        await first
        assert queue.batcher.threads == [True]
        await queue.run(rows(0))  # on the loop, so the queue is idle when it returns

        assert queue.submit(alone=True, **rows(1))[0].done()
        waiting = [queue.submit(**rows(2))[0], queue.submit(alone=True, **rows(3))[0]]
        assert not any(future.done() for future in waiting)
        await asyncio.gather(*waiting)
        return queue

    queue = asyncio.run(main())

    # A batch of two has no measured cost yet, so it goes to a thread.
    assert (queue.batcher.runs[2:], queue.batcher.threads[2:]) == ([[1], [2, 3]], [False, True])
    counted = queue.metrics.counts().statistics()["m", "1"]
    assert (counted.runs, counted.rows, counted.queued.times, counted.waiting) == (4, 5, 5, 0)


def test_a_full_queue_refuses_and_a_cancelled_request_makes_room():
    async def main():
        queue = Queue(scale(2), max_queue=2)
        (_, cancel), (kept, _) = queue.submit(**rows(1)), queue.submit(**rows(2))
        with pytest.raises(errors.Overloaded, match="full at 2"):
            queue.submit(**rows(3))
        cancel()
        await asyncio.gather(kept, queue.submit(**rows(4))[0])
        return queue.batcher.runs

    assert [number for run in asyncio.run(main()) for number in run] == [2, 4]


def test_a_lost_device_fails_its_request_and_marks_the_worker_for_replacement(monkeypatch):
    def lose_device(*arguments):
        raise errors.DeviceLost("gone")

    async def main():
        queue = Queue(scale(2))
        monkeypatch.setattr(queue.batcher.program.engine, "run", lose_device)
        return await queue.run(rows(1)), queue.watchdog

    [outcome], watchdog = asyncio.run(main())

    assert (outcome.status, watchdog.status.wants_replacing(0)) == (503, True)
    assert watchdog.fault == "the device of model 'm' has stopped working"


def test_cancelling_a_run_stops_it_and_the_next_one_starts():
    async def main():
        queue = Queue(SLOW)
        endless, cancel = queue.submit(steps=np.array(10**12))
        while not queue.batcher.runs:
            await asyncio.sleep(0.01)
        cancel()
        [result] = await asyncio.wait_for(queue.run({"steps": np.array(3)}), 60)
        return endless.done(), result["total"], queue.batcher.threads

    # Its cost follows a value and not a shape, so no run of it may hold the loop.
    assert asyncio.run(main()) == (False, 3, [True, True])


def test_a_short_run_that_finds_no_memory_is_repeated_on_a_thread(monkeypatch):
    async def main():
        queue = Queue(scale(2))
        await queue.warm_up(rows(0))
        engine, failures = queue.batcher.program.engine, [errors.OutOfMemory("none left")]
        real = engine.run

        def run(*arguments):
            if failures:
                raise failures.pop()
            return real(*arguments)

        monkeypatch.setattr(engine, "run", run)
        return await queue.submit(alone=True, **rows(3))[0], queue.batcher.threads

    result, threads = asyncio.run(main())

    assert (result["y"].tolist(), threads) == ([[6, 6]], [False, True])
