"""Encode and write a long reply in pieces, no faster than its client reads them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from shapeserve.api.core.cpu_budget import CpuBudget
from shapeserve.api.core.replies import PIECE_BYTES, Events, LongBody


async def write_pieces(
    body: LongBody | Events, budget: CpuBudget, write: Callable[[bytes], Awaitable[None]]
) -> None:
    """`write` waits while the client is behind, and raises if it has left."""
    if isinstance(body, Events):
        async for event in body:
            await write(event)
        return
    loop, encode_next = asyncio.get_running_loop(), partial(next, body.pieces, None)
    while (piece := await budget.run("encode", PIECE_BYTES, encode_next)) is not None:
        await write(piece)
        # As `sleep(0)` does, which needs a task.
        turn_over = loop.create_future()
        loop.call_soon(_finish, turn_over)
        await turn_over


def _finish(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)
