"""One timer for all the deadlines of a connection, since a timer for each request is slow."""

import asyncio
import math
from collections.abc import Callable
from time import perf_counter


class Alarm:
    """A later deadline moves it on only when it rings. Times are by `perf_counter`."""

    def __init__(self) -> None:
        self.at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, when: float, ring: Callable[[], None]) -> None:
        """Unless it rings sooner anyway. `ring` checks what is due, and may set it again."""
        if when < self.at:
            self.cancel()
            loop, self.at = asyncio.get_running_loop(), when
            self._timer = loop.call_later(when - perf_counter(), self._ring, ring)

    def _ring(self, ring: Callable[[], None]) -> None:
        self.at, self._timer = math.inf, None
        ring()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.at, self._timer = math.inf, None
