"""Limit how long decoding and encoding hold the event loop, so that small requests get through."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from typing import Literal, TypeVar

from shapeserve.serving.scheduling.turns import Turns, WorkQueue
from shapeserve.serving.servable import SMALL_BYTES

LARGE_BYTES = 4 << 20
_SECONDS_A_TURN = 0.005
_THREADS = 2  # each takes turns at the GIL with the event loop

T = TypeVar("T")
Stage = Literal["read", "decode", "encode"]


class CpuBudget:
    """Small work runs at once, and large work on a thread. The rest gets 5 ms of each loop turn."""

    def __init__(self) -> None:
        self._waiting, self._threads = WorkQueue(), Turns(_THREADS)
        self._spent: float | None = None  # in this turn of the loop, if one is being counted

    async def run(self, stage: Stage, size: int, work: Callable[[], T]) -> T:
        """`size` is the bytes that `work` handles. Only a request's first stage may be shed."""
        if size <= SMALL_BYTES:
            return work()
        if size > LARGE_BYTES:
            async with self._threads.taken(may_shed=stage == "read"):
                return await asyncio.to_thread(work)
        # To put off decoding would keep the parsed body, several times its size, in memory.
        if stage != "decode" and (self._waiting or self._is_spent):
            await self._waiting.add(lambda: None, may_shed=stage == "read")
        return self._counted(work)

    @property
    def _is_spent(self) -> bool:
        return self._spent is not None and self._spent >= _SECONDS_A_TURN

    def _counted(self, work: Callable[[], T]) -> T:
        if (spent := self._spent) is None:
            asyncio.get_running_loop().call_soon(self._next_turn)
        started = perf_counter()
        try:
            return work()
        finally:
            self._spent = (spent or 0) + perf_counter() - started

    def _next_turn(self) -> None:
        """One at a time, so that a body is decoded while its parsed form is in the CPU's cache."""
        self._spent = 0 if self._waiting else None
        if self._waiting:
            self._waiting.do_next()
            asyncio.get_running_loop().call_soon(self._next_turn)
