"""Keep each sequence on one server: the last to start an id takes it from the one that had it.

Otherwise a later step could reach the first server, and run on the state that was left there.
Only starts and ends touch the state folder, and they do so in order, on a thread of their own.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from shapeserve.errors import InvalidState, quote
from shapeserve.serving.sequences.claim_files import ClaimFiles
from shapeserve.serving.sequences.directory import Key, digest
from shapeserve.serving.state.store import Store, storage_errors

_POLL_SECONDS = 0.25  # a start on another server waits for it
_IDLE_SECONDS = 1.0
_RETRY_SECONDS = 0.02
_PATIENCE_SECONDS = 5.0


class Claims:
    def __init__(self, store: Store, owner: str) -> None:
        """`owner` is what is served, since servers of other models may share the folder."""
        self._files, self._owner = ClaimFiles(store), owner
        self._is_shared = store.persistent
        self._thread = ThreadPoolExecutor(1, "claims")
        self._taken: dict[str, Key] = {}

    async def take(self, key: Key) -> None:
        """Return when no other server has it. Call `release` even if this raises."""
        if not self._is_shared:
            return
        name, until = self._name(key), time.monotonic() + _PATIENCE_SECONDS
        self._taken[name], loop = key, asyncio.get_running_loop()
        with storage_errors():
            while not await loop.run_in_executor(self._thread, self._files.take, name):
                if time.monotonic() > until:
                    raise InvalidState(
                        f"another replica has the sequence {quote(key[1])}, and has not given "
                        f"it up within {_PATIENCE_SECONDS:g} s",
                        hint="try again, or start with a new id",
                    )
                await asyncio.sleep(_RETRY_SECONDS)

    def release(self, key: Key) -> None:
        if self._taken.pop(name := self._name(key), None):
            self._thread.submit(self._files.release, name)

    @asynccontextmanager
    async def running(self, end: Callable[[Key], None]) -> AsyncIterator[None]:
        """`end` is called for each sequence that another server wants."""
        task = asyncio.create_task(self._keep_giving_up(end))
        try:
            yield
        finally:
            task.cancel()
            if self._files.has_joined:
                closing = asyncio.wrap_future(self._thread.submit(self._files.close))
                with suppress(OSError):  # the next server to join clears what is left
                    await asyncio.wait_for(closing, _PATIENCE_SECONDS)

    async def _keep_giving_up(self, end: Callable[[Key], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(_POLL_SECONDS if self._taken else _IDLE_SECONDS)
            if not self._files.has_any:
                continue
            with suppress(OSError):
                for name in await loop.run_in_executor(self._thread, self._files.to_give_up):
                    if key := self._taken.get(name):
                        end(key)
                    else:  # an earlier release failed
                        self._thread.submit(self._files.release, name)

    def _name(self, key: Key) -> str:
        return digest((self._owner, *key), 16).hex()
