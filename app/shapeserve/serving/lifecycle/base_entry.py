"""What an id has in one worker, whether it is a model or a pipeline."""

import logging
import time
from abc import ABC, abstractmethod

from shapeserve.errors import NotFound, NotReady, ShapeserveError, listing, quote
from shapeserve.serving.lifecycle.desired_state import Plan
from shapeserve.serving.lifecycle.served_model import LoadFailure

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30.0


class Period:
    """It lasts until an id is unloaded or removed, whatever versions come and go."""

    is_over = False


class BaseEntry(ABC):
    def __init__(self, plan: Plan, *, is_quiet: bool) -> None:
        """Every worker sees the same events, so all but one are `is_quiet` about them."""
        self.plan, self._is_quiet = plan, is_quiet
        self.failure: LoadFailure | None = None  # of the default version; another may serve on
        self.period = Period()
        self._is_gone = False
        self._backoff = 0.0
        self._logged: list[str] = []

    @property
    @abstractmethod
    def notices(self) -> list[str]: ...

    def number(self, version: str) -> int:
        numbers = {str(number): number for number in self.plan.versions}
        if version not in numbers:
            raise NotFound(
                f"model {self.plan.id!r} has no version {quote(version)}",
                hint=f"its versions are {listing(numbers)}",
            )
        return numbers[version]

    def _end_period(self) -> None:
        self.period.is_over, self.period = True, Period()

    def _why_not_served(self) -> ShapeserveError:
        id = self.plan.id
        if self._is_gone:
            return NotFound(f"model {id!r} has been removed")
        if self.plan.unloaded:
            return NotFound(f"model {id!r} is unloaded", hint="POST its /load route to serve it")
        if self.failure is not None:
            return NotReady(f"model {id!r} failed to load: {self.failure.error}", model=id)
        return NotReady(f"model {id!r} is still loading", model=id)

    def _fail(self, number: int, failure: LoadFailure) -> None:
        is_retry = self.failure and self.failure.retry_at and failure.retry_at
        self.failure = failure.with_traceback(None)
        self._backoff = min(2 * self._backoff or 1, _MAX_BACKOFF_SECONDS) if is_retry else 0
        if failure.retry_at:
            failure.retry_at = max(failure.retry_at, time.monotonic() + self._backoff)
        level = logging.DEBUG if is_retry else logging.ERROR
        self._log(level, "model %r: version %d failed to load: %s", number, failure.error)

    def _log_notices(self) -> None:
        logged, self._logged = self._logged, self.notices
        for notice in self._logged:
            if notice not in logged:
                self._log(logging.WARNING, "model %r: %s", notice)

    def _log(self, level: int, message: str, *arguments: object) -> None:
        log.log(logging.DEBUG if self._is_quiet else level, message, self.plan.id, *arguments)
