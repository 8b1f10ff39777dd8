"""Several runs of one model at once in one worker, for Triton's `instance_group`."""

from collections.abc import Sequence

from shapeserve.serving.loading import Loaded
from shapeserve.serving.metrics import Meter
from shapeserve.serving.scheduler import Scheduler
from shapeserve.tensors.signature import Feeds


class Instances:
    """Stands in for one scheduler. Its schedulers share an engine, and so the weights."""

    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._requests = dict.fromkeys(schedulers, 0)

    def check_room(self) -> None:
        self._least_busy().check_room()

    async def run(self, feeds: Feeds, outputs: tuple[str, ...]) -> Feeds:
        scheduler = self._least_busy()
        self._requests[scheduler] += 1
        try:
            return await scheduler.run(feeds, outputs)
        finally:
            self._requests[scheduler] -= 1

    def _least_busy(self) -> Scheduler:
        return min(self._requests, key=self._requests.__getitem__)


def schedule(loaded: Loaded, max_queue: int, meter: Meter) -> Scheduler | Instances:
    share = max(1, min(max_queue, loaded.max_queue or max_queue) // loaded.instances)
    schedulers = [Scheduler(loaded, share, meter) for _ in range(loaded.instances)]
    return Instances(schedulers) if loaded.instances > 1 else schedulers[0]
