"""Fill a new file of the store durably."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from shapeserve.files import sync_folder
from shapeserve.serving.store import storage_errors

_WRITE_BYTES = 1 << 20


async def write_whole(content: bytes, file: BinaryIO) -> None:
    await asyncio.to_thread(lambda: _write(file, bytearray(content), last=True))


async def write_chunks(chunks: AsyncIterator[bytes], file: BinaryIO) -> None:
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(_write, file, pending)
    await asyncio.to_thread(_write, file, pending, last=True)


def _write(file: BinaryIO, pending: bytearray, *, last: bool = False) -> None:
    with storage_errors():
        while pending:
            del pending[: file.write(pending)]
        if last:
            os.fsync(file.fileno())
            sync_folder(Path(file.name).parent)
