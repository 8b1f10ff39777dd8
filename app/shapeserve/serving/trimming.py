"""Give memory back after a large request or an unload, which the allocator would keep."""

import asyncio
import gc
import time

from shapeserve.host import release_free_memory, resident_memory

_SLACK_BYTES = 16 << 20
_PAUSE_SECONDS = 0.9  # what a busy worker gives back, it has to fault in again


class Trimmer:
    def __init__(self) -> None:
        self._trimmed_at = 0.0
        self.reset()

    def reset(self) -> None:
        """Call when a model comes or goes, since that moves what is normal."""
        self._floor = self._latest = 0

    async def trim_if_grown(self) -> None:
        resident, now = resident_memory(), time.monotonic()
        if resident > self._floor + _SLACK_BYTES and now - self._trimmed_at > _PAUSE_SECONDS:
            self._trimmed_at = now
            if abs(resident - self._latest) > _SLACK_BYTES:
                gc.collect()  # an error's traceback can hold a whole request in a cycle
            await asyncio.to_thread(release_free_memory)
            self._latest = resident_memory()
            self._floor = min(self._floor or self._latest, self._latest)
