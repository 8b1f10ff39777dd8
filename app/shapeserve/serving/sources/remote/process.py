"""The download process. It reads a `Job` from standard input, and writes `Event` lines.

The services' libraries start threads, which would not survive a fork, and take memory that no
worker needs. Parsing a model that has just arrived is also safer here.
"""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shapeserve.errors import install_hint
from shapeserve.files import try_lock
from shapeserve.host import lift_allocation_limit
from shapeserve.serving.sources.remote.address import Address, parse_address
from shapeserve.serving.sources.remote.downloader import Event, Job
from shapeserve.serving.sources.remote.mirror import Mirror, SourceError, cannot_store
from shapeserve.serving.sources.remote.services.base import Service, without_secrets
from shapeserve.serving.sources.remote.sync import Sync

_SOURCES_AT_ONCE = 8
_PROGRESS_SECONDS = 0.1
_NICENESS = 10

_slots = threading.Semaphore(_SOURCES_AT_ONCE)
_writing = threading.Lock()


def main() -> None:
    lift_allocation_limit()
    job = Job.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if job.keeps_running:
        os.nice(_NICENESS)
    threads = [threading.Thread(target=_Follower(url, job).run) for url in job.urls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


def _exit_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


class _Follower:
    """Keeps one mirror up to date."""

    def __init__(self, url: str, job: Job) -> None:
        self._job, self._mirror = job, Mirror(parse_address(url), job.cache)
        self._sync: Sync | None = None
        self._next_progress = 0.0

    def run(self) -> None:
        job, mirror = self._job, self._mirror
        while True:
            problem, is_done = self._check()
            mirror.report(problem, job.since)
            is_done = is_done and not mirror.address.is_polled
            if is_done or not job.keeps_running:
                self._tell(Event(source=mirror.folder.name, is_done=is_done, problem=problem))
                return
            time.sleep(job.poll_seconds)

    def _check(self) -> tuple[str | None, bool]:
        """Any problem, and whether nothing is left to do."""
        job, mirror = self._job, self._mirror
        try:
            with _slots, self._locked():
                if self._sync is None:
                    keys = tuple(map(bytes.fromhex, job.keys))
                    service = _service(mirror.address)
                    self._sync = Sync(mirror, service, keys, job.poll_seconds, self._on_progress)
                return None, self._sync.run()
        except SourceError as error:
            problem = str(error)
        except OSError as error:
            problem = str(cannot_store(error.strerror))
        except Exception as error:  # its traceback may hold a URL with its secrets
            problem = f"the download failed ({type(error).__name__}: {without_secrets(error)})"
        self._sync = None  # so that new credentials are read
        return problem, False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._mirror.make()
        with self._mirror.lock_file.open("ab") as lock:
            if not try_lock(lock):
                self._tell(Event(source=self._mirror.folder.name, is_waiting=True))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _on_progress(self, file: str, done: int, size: int | None) -> None:
        if done == size or time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._tell(Event(source=self._mirror.folder.name, file=file, done=done, size=size))

    def _tell(self, event: Event) -> None:
        with _writing, suppress(BrokenPipeError):
            print(event.model_dump_json(), flush=True)


def _service(address: Address) -> Service:
    if address.scheme in ("https", "http"):
        from shapeserve.serving.sources.remote.services.web import Web

        return Web(address)
    try:
        if address.scheme == "hf":
            from shapeserve.serving.sources.remote.services.hub import Hub

            return Hub(address)
        if address.scheme == "s3":
            from shapeserve.serving.sources.remote.services.s3 import S3

            return S3(address)
        from shapeserve.serving.sources.remote.services.cloud import CloudBucket

        return CloudBucket(address)
    except ImportError:
        raise SourceError(
            f"{address.scheme}:// needs the remote extra",
            hint=install_hint("remote"),
        ) from None
