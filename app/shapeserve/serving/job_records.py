"""Each training job's status, in the state folder, where every worker can read it."""

import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from shapeserve.errors import NotFound, quote
from shapeserve.files import replace_file, try_lock
from shapeserve.serving.store import Store, storage_errors

_KEPT_JOBS = 100
_JOB_ID = re.compile(r"[0-9a-f]{20}")


class Epoch(BaseModel):
    epoch: int
    loss: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None


class JobStatus(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    job: str
    model: str
    base_version: str
    state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
    epoch: int = 0
    epochs: int = 0
    step: int = 0
    steps: int = 0
    loss: float | None = None
    """Of the latest step."""
    history: list[Epoch] = []
    trainable: list[str] = []
    skipped: dict[str, str] = {}
    """Weights that are not trained, each with the reason."""
    version: str | None = None
    """The version that the job published."""
    error: str | None = None


class JobRecords:
    """A job's worker holds the lock on its `alive` file, so a job without one has died."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folder = store.folder / "jobs"

    @contextmanager
    def claim(self, model: str, base_version: str) -> Iterator[JobStatus]:
        """Call with the store locked, so that jobs are counted one at a time."""
        job = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(4)}"
        with storage_errors():
            (self._folder / job).mkdir(parents=True)
            alive = (self._folder / job / "alive").open("xb")
        with alive:
            try_lock(alive)
            status = JobStatus(job=job, model=model, base_version=base_version)
            self.write(status)
            for old in self._ids()[:-_KEPT_JOBS]:
                if not self._is_alive(old):
                    self.forget(old)
            yield status

    def write(self, status: JobStatus) -> None:
        with storage_errors():
            path = self._folder / status.job / "status.json"
            replace_file(path, status.model_dump_json().encode(), durable=status.state != "running")

    def read(self, model: str, job: str) -> JobStatus:
        unknown = NotFound(f"model {model!r} has no training job {quote(job)}")
        if not _JOB_ID.fullmatch(job):
            raise unknown
        alive = self._is_alive(job)  # first, or a job that ends meanwhile would look dead
        if (status := self._written(job)) is None or status.model != model:
            raise unknown
        return status if alive or status.state != "running" else self._after_death(status)

    def of_model(self, model: str) -> list[JobStatus]:
        found = []
        for job in self._ids():
            with suppress(NotFound):
                found.append(self.read(model, job))
        return found

    def count_running(self) -> int:
        """A job says that it has ended a moment before it lets go of its lock."""
        return sum(self._is_alive(job) and not self._has_ended(job) for job in self._ids())

    def mark(self, job: str, name: Literal["cancel", "publishing"], text: str = "") -> None:
        with storage_errors():
            replace_file(self._folder / job / name, text.encode())

    def is_cancelled(self, job: str) -> bool:
        return os.path.exists(self._folder / job / "cancel")

    def forget(self, job: str) -> None:
        shutil.rmtree(self._folder / job, ignore_errors=True)

    def _written(self, job: str) -> JobStatus | None:
        try:
            return JobStatus.model_validate_json((self._folder / job / "status.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def _has_ended(self, job: str) -> bool:
        return (status := self._written(job)) is not None and status.state != "running"

    def _after_death(self, status: JobStatus) -> JobStatus:
        """Its worker may have died between storing the new version and saying so."""
        record = self._store.read().models.get(status.model)
        with suppress(OSError):
            file = (self._folder / status.job / "publishing").read_text()
            for number, name in record.uploads.items() if record else ():
                if name == file:
                    return status.model_copy(update={"state": "succeeded", "version": str(number)})
        return status.model_copy(update={"state": "failed", "error": "its server process ended"})

    def _ids(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*") if _JOB_ID.fullmatch(path.name))

    def _is_alive(self, job: str) -> bool:
        try:
            with (self._folder / job / "alive").open("rb") as alive:
                return not try_lock(alive, shared=True)
        except OSError:
            return False
