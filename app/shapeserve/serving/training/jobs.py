"""Training jobs: the worker that starts one watches its process, and publishes its weights."""

import asyncio
import logging
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any

from shapeserve.errors import InvalidModel, InvalidState, Overloaded, ShapeserveError, StorageFailed
from shapeserve.runtime.training.config import FitCfg, TrainCfg
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.rollouts.new_versions import Terms, update_weights
from shapeserve.serving.state.store import read_errors
from shapeserve.serving.training.job_process import LENGTH_BYTES, JobSpec, Started
from shapeserve.serving.training.job_records import Epoch, JobStatus
from shapeserve.tensors.dtypes import Array

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_MAX_HISTORY = 1000
_START_JOB = "from shapeserve.serving.training.job_process import main; main()"


class _Cancelled(Exception):
    pass


class Jobs:
    def __init__(self, admin: Admin) -> None:
        self._manager, self._admin = admin.manager, admin
        self._settings = admin.manager.settings
        self.records = admin.jobs
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def start(
        self,
        served: ServedModel,
        train: TrainCfg,
        fit: FitCfg,
        data: dict[str, Array],
        terms: Terms,
    ) -> JobStatus:
        """Returns once the job has checked the model and the data, and raises if it refuses."""
        load_spec = served.loaded.spec
        job_spec = JobSpec(
            load_spec,
            served.loaded.copy.folder if served.loaded.copy else None,
            served.signature.shapes(),
            served.loaded.program.accepted,
            self._settings.model_keys,
            train,
            fit,
            data,
        )
        async with AsyncExitStack() as held:
            async with self._manager.store.locked(self._settings.load_timeout_seconds):
                self._require_base(served.id, load_spec)
                if self.records.count_running() >= (most := self._settings.max_training_jobs):
                    raise Overloaded(f"{most} training jobs are running (--max-training-jobs)")
                base = await self._base(served.id)
                status = held.enter_context(self.records.claim(served.id, base, served.version))
            try:
                process = await held.enter_async_context(_job_process(job_spec))
                started = await self._first_report(process)
                self._require_base(served.id, load_spec)
            except BaseException:
                self.records.forget(status.job)
                raise
            status.trainable, status.skipped = started.trainable, started.skipped
            status.epochs = fit.epochs
            self.records.write(status)
            task = asyncio.create_task(
                self._watch(held.pop_all(), process, status, load_spec, terms)
            )
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return status.model_copy()

    def status(self, model: str, job: str) -> JobStatus:
        return self.records.read(self._ids(model), job)

    async def history(self, model: str) -> list[JobStatus]:
        base = await self._base(model)
        return await asyncio.to_thread(self.records.of_model, self._ids(model), base)

    async def cancel(self, model: str, job: str) -> JobStatus:
        """The job's final status, which is not "cancelled" if it had already ended."""
        if self.status(model, job).state == "running":
            self.records.mark(job, "cancel")
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.load_timeout_seconds):
                    while self.status(model, job).state == "running":
                        await asyncio.sleep(_POLL_SECONDS)
        return self.status(model, job)

    def _ids(self, model: str) -> list[str]:
        return self._manager.files(model).ids(model)

    async def _base(self, model: str) -> str | None:
        with read_errors():
            return await asyncio.to_thread(self._manager.entry(model).plan.found.digest)

    def _require_base(self, model: str, load_spec: LoadSpec) -> None:
        """A job whose version is gone could never publish, and would only hold its slot."""
        entry = self._manager.entries.get(model)
        if entry is None or all(r.file != load_spec.file for r in entry.plan.versions.values()):
            raise InvalidState("the version that the job began from is gone; nothing was published")

    async def _first_report(self, process: Process) -> Started:
        try:
            async with asyncio.timeout(self._settings.load_timeout_seconds):
                started: Started = await _next_report(process)
        except TimeoutError:
            raise InvalidModel("the job did not start in time (--load-timeout-seconds)") from None
        return started

    async def _watch(
        self,
        held: AsyncExitStack,
        process: Process,
        status: JobStatus,
        load_spec: LoadSpec,
        terms: Terms,
    ) -> None:
        async with held:
            try:
                weights = await self._follow(process, status, load_spec)
                status.version = await self._publish(status, load_spec, weights, terms)
                status.state = "succeeded"
            except _Cancelled:
                status.state = "cancelled"
            except ShapeserveError as error:
                status.state, status.error = "failed", str(error)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            log.info("model %r: training job %s %s", status.model, status.job, status.state)
            with suppress(ShapeserveError):  # then readers find the job dead, and say so
                self.records.write(status)

    async def _follow(
        self, process: Process, status: JobStatus, load_spec: LoadSpec
    ) -> Mapping[str, Array]:
        written_at = 0.0
        while True:
            report = await self._report_unless_cancelled(process, status, load_spec)
            if isinstance(report, dict):
                return report
            status.epoch, status.step, status.steps = report.epoch, report.step, report.steps
            status.loss = report.loss
            if report.result is not None:
                status.history = [*status.history, Epoch(**asdict(report.result))][-_MAX_HISTORY:]
            if (now := asyncio.get_running_loop().time()) - written_at > _POLL_SECONDS:
                with suppress(StorageFailed):  # the next write has all that this one had
                    self.records.write(status)
                written_at = now

    async def _report_unless_cancelled(
        self, process: Process, status: JobStatus, load_spec: LoadSpec
    ) -> Any:
        report = asyncio.create_task(_next_report(process))
        try:
            while not self.records.is_cancelled(status.job):
                self._require_base(status.model, load_spec)
                if (await asyncio.wait([report], timeout=_POLL_SECONDS))[0]:
                    return report.result()
            raise _Cancelled
        finally:
            report.cancel()

    async def _publish(
        self, status: JobStatus, load_spec: LoadSpec, weights: Mapping[str, Array], terms: Terms
    ) -> str:
        def check(served: ServedModel, file_name: str) -> None:
            if self.records.is_cancelled(status.job):
                raise _Cancelled
            if served.loaded.spec.file != load_spec.file:
                raise InvalidState("the model changed while the job ran, so nothing was published")
            self.records.mark(status.job, "publishing", file_name)

        return str(await update_weights(self._admin, status.model, weights, terms, check))


@asynccontextmanager
async def _job_process(job_spec: JobSpec) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        _START_JOB,
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | {"PYTHONSAFEPATH": "1"},  # the working folder is no place for imports
        start_new_session=True,  # Ctrl+C is for the server, which ends its jobs itself
    )
    try:
        if process.stdin is not None:
            process.stdin.write(await asyncio.to_thread(pickle.dumps, job_spec, protocol=5))
        del job_spec
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _next_report(process: Process) -> Any:
    reports = process.stdout or asyncio.StreamReader()
    try:
        length = int.from_bytes(await reports.readexactly(LENGTH_BYTES))
        report = pickle.loads(await reports.readexactly(length))
    except asyncio.IncompleteReadError:
        raise InvalidState(f"the job's process died (status {await process.wait()})") from None
    if isinstance(report, ShapeserveError):
        raise report
    return report
