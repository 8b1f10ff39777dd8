"""The supervisor's view of one worker: whether it is frozen, and what made it die."""

import faulthandler
import logging
import os
import re
import signal
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

from shapeserve.api.services import Services
from shapeserve.cluster.local.processes import cause_of_death
from shapeserve.serving.supervision.worker_status import Activity

log = logging.getLogger(__name__)

_LONGEST_TICK_SECONDS = 1.5  # after a longer one, the supervisor was paused with the workers
_FAULTING_THREAD = re.compile(rb"^Current thread (0x\w+)", re.MULTILINE)


class Monitor:
    """Make it before forking."""

    def __init__(self, services: Services, slot: int) -> None:
        self._settings, self._slot = services.settings, slot
        self._status, self._crashes = services.watchdog.status, services.crashes
        self._dump, self._dump_inlet = os.pipe()
        for end in self._dump, self._dump_inlet:
            os.set_blocking(end, False)
        self.restart()

    def restart(self) -> None:
        self._beats, self._checked_at = self._status.beats(self._slot), time.monotonic()
        self._silent_seconds = self._leaving_seconds = 0.0
        self._why_killed: str | None = None

    def join(self) -> None:
        """Call in the worker."""
        self._status.join(self._slot)
        faulthandler.enable(self._dump_inlet)

    @property
    def is_leaving(self) -> bool:
        return self._status.wants_replacing(self._slot)

    def kill_if_hung(self, worker: BaseProcess) -> None:
        settings, now, beats = self._settings, time.monotonic(), self._status.beats(self._slot)
        seconds = min(now - self._checked_at, _LONGEST_TICK_SECONDS)
        self._silent_seconds = self._silent_seconds + seconds if beats == self._beats else 0
        self._leaving_seconds += seconds * self.is_leaving
        self._beats, self._checked_at = beats, now
        grace = settings.load_timeout_seconds * self._status.is_loading(self._slot)
        if self._silent_seconds > settings.hang_timeout_seconds + grace:
            self._why_killed = f"frozen for {self._silent_seconds:.0f} s, --hang-timeout-seconds"
        elif self._leaving_seconds > settings.drain_seconds:
            self._why_killed = "its last requests outlasted --drain-seconds"
        if self._why_killed:
            worker.kill()

    def report_end(self, worker: BaseProcess) -> None:
        """Log why it ended, and count a crash against a model if that one is surely to blame."""
        has_left = self.is_leaving and worker.exitcode == 0
        was_loading = self._status.is_loading(self._slot)
        activities, thread = self._status.clear(self._slot), self._faulting_thread()
        if has_left:
            log.warning("worker %s has ended%s, and is replaced", worker.pid, _during(activities))
            return
        # A fault in one of the engine's own threads names none of ours.
        suspects = [each for each in activities if thread in (None, each.thread)]
        keys = {suspect.crash_key for suspect in suspects}
        is_sure = len(keys) == 1 and not (thread is None and was_loading)
        if is_sure and worker.exitcode not in (0, -signal.SIGKILL):
            self._crashes.add(keys.pop())
        cause = self._why_killed or cause_of_death(worker)
        during = _during(suspects or activities)
        log.error("worker %s died (%s)%s; replacing it", worker.pid, cause, during)

    def _faulting_thread(self) -> int | None:
        with suppress(BlockingIOError):
            if found := _FAULTING_THREAD.search(os.read(self._dump, 1 << 20)):
                return int(found[1], 16)
        return None


def _during(activities: list[Activity]) -> str:
    return f" while running {' and '.join(map(str, activities))}" if activities else ""
