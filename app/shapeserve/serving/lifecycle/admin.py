"""Change models: take the lock, load the new model aside, store it, switch, and tell the peers."""

import asyncio
import copy
import logging
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace

from shapeserve.errors import (
    InvalidRequest,
    InvalidState,
    NotFound,
    PreconditionFailed,
    ShapeserveError,
    StorageFailed,
    quote,
)
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.lifecycle.desired_state import Plan, Records, make_plan
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.pending_change import PendingChange
from shapeserve.serving.lifecycle.served_model import LoadedModel, LoadFailure, ServedModel
from shapeserve.serving.rollouts.compatibility import (
    require_compatible,
    require_pipelines_fit,
    require_pipelines_spared,
)
from shapeserve.serving.sequences.building import without_state
from shapeserve.serving.sources.external_data import data_digest
from shapeserve.serving.state.schema import Record, State, Traffic, new_report
from shapeserve.serving.state.store import read_errors
from shapeserve.serving.training.job_records import JobRecords, JobStatus
from shapeserve.tensors.resizing import resize_inputs
from shapeserve.tensors.spec import InputSpec

log = logging.getLogger(__name__)

ABSENT = ","  # stands for the ETag of a model that does not exist; no If-Match can hold it

_NEW_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")


class Admin:
    def __init__(self, manager: ModelManager) -> None:
        self.manager, self._store, self._settings = manager, manager.store, manager.settings
        self.jobs = JobRecords(manager.store, manager.owner)
        self._etags: list[str] | None = None

    def expecting(self, etags: list[str] | None) -> "Admin":
        """The same, but it changes only a model that has one of these ETags. "*" is any."""
        admin = copy.copy(self)
        admin._etags = etags
        return admin

    async def require_expected(self, id: str) -> None:
        if self._etags is None:
            return
        entry = self.manager.entries.get(id)
        with read_errors():
            now = {"*", await asyncio.to_thread(entry.plan.etag)} if entry else {ABSENT}
        if now.isdisjoint(self._etags):
            header = "If-None-Match" if ABSENT in self._etags else "If-Match"
            raise PreconditionFailed(
                f"model {quote(id)} is not as {header} says", hint="GET it for its ETag"
            )

    async def resize(self, id: str, specs: Sequence[InputSpec], options: ResizeOptions) -> None:
        async with self.changing(id, "resize") as change:
            served = await self.default(id)
            _require_no_split(entry := self.manager.model_entry(id))
            loaded, signature = served.loaded, served.loaded.program.signature
            shapes = resize_inputs(signature, loaded.program.origin.exported, specs)
            for name, shape in shapes.items():
                least = [dim.low for dim in shape.dims or ()]
                self._settings.limits.check_tensor(name, least, signature.inputs[name].dtype)
            program = await asyncio.to_thread(loaded.program.resized, specs, options)
            if not options.force:
                signature = without_state(program.signature, served.settings)
                resized = replace(loaded.summary, signature=signature)
                await require_pipelines_fit(self.manager, served, resized, is_next=False)
            resize = loaded.spec.resize_to_store(shapes, program.options)
            change.update(resizes={**change.record.resizes, int(served.version): resize})
            change.previous = loaded.resized_to(program)
            # So that a promotion keeps it. It is never forced on another graph.
            for number in entry.plan.on_trial:
                with suppress(ShapeserveError):
                    other = (await entry.version(str(number))).loaded
                    own = await asyncio.to_thread(
                        other.program.resized, specs, replace(options, force=False)
                    )
                    resize = other.spec.resize_to_store(own.signature.shapes(), own.options)
                    change.update(resizes={**change.record.resizes, number: resize})

    async def reset_shapes(self, id: str, *, force: bool = False) -> None:
        async with self.changing(id, "undo resize") as change:
            _require_no_split(entry := self.manager.model_entry(id))
            undone, resizes = {entry.plan.default, *entry.plan.on_trial}, change.record.resizes
            change.update(resizes={n: resize for n, resize in resizes.items() if n not in undone})
            is_step = any(pipeline.uses(id) for pipeline in self.manager.pipelines)
            if is_step and not force and (old := await self.answering(id)):
                new = await self.load_version(id, change, entry.plan.default, change.previous)
                await require_pipelines_fit(self.manager, old, new.summary, is_next=False)

    async def load(self, id: str) -> None:
        async with self.changing(id, "load") as change:
            change.serve_again(self.manager.entry(id))

    async def unload(self, id: str) -> None:
        async with self.changing(id, "unload") as change:
            self.manager.entry(id)
            change.update(unloaded=True)

    async def delete(self, id: str, version: str | None, *, force: bool = False) -> None:
        """The user's files are never deleted, only no longer served."""
        async with self.changing(
            id, f"delete version {version}" if version else "delete"
        ) as change:
            entry, record = self.manager.entry(id), change.record
            plan, number = entry.plan, None if version is None else entry.number(version)
            if number is not None and isinstance(entry, ModelEntry) and not force:
                await require_pipelines_spared(self.manager, entry, number)
            if number is None or plan.default_without(number) is None:
                if number is not None and plan.staged:
                    raise InvalidState(
                        f"version {number} is the only one of {id!r} that is not staged",
                        hint="promote another first",
                    )
                change.forgets = not (plan.found.is_model or plan.is_pipeline)
                change.ends_jobs = True
                change.update(unloaded=True)
                if number in record.uploads:
                    change.update(withdrawn=[])  # so that there is something left to load
                change.drop_import()
            elif number not in record.uploads:
                change.update(withdrawn=[*record.withdrawn, number])
            if number is not None and number in change.record.uploads:
                change.drop_uploads(number)
            if number == plan.default or number in record.traffic.split:
                change.end_split()

    async def discard_set_aside(self, id: str) -> None:
        """Delete for good the changes that were stored for earlier files of this id."""
        manager = self.manager
        async with self._locked(id):
            state, found = manager.state, manager.files(id)
            with read_errors():
                records = await asyncio.to_thread(Records.of, id, found, state, manager.owner)
            if not records.set_aside or any(f.alias == id for f in manager.found.values()):
                raise NotFound(f"model {quote(id)} has no changes that are set aside")
            kept = {id: records.carried} if records.carried and not records.applying else {}
            await self._commit(id, "discard", state.replacing(records.set_aside, kept), None)

    async def default(self, id: str) -> ServedModel:
        """The version that a change builds on, if it is in a state to be built on."""
        entry = self.manager.model_entry(id)
        if entry.plan.unloaded:
            raise InvalidState(f"model {id!r} is unloaded", hint="load it first")
        served = await entry.version(None)
        if entry.failure is not None:
            raise InvalidState(
                f"the default version's file of {id!r} is bad: {entry.failure.error}"
            )
        return served

    async def answering(self, id: str) -> ServedModel | None:
        """The version that callers rely on just now, if any."""
        if (entry := self.manager.upload_target(id)) is None:
            return None
        await entry.make_resident()
        return entry.served

    async def require_compatible(self, id: str, new: LoadedModel) -> None:
        if (old := await self.answering(id)) is not None:
            await require_pipelines_fit(self.manager, old, new.summary, is_next=True)
            await asyncio.to_thread(require_compatible, old.loaded, new)

    async def load_version(
        self, id: str, change: PendingChange, number: int, previous: LoadedModel | None
    ) -> LoadedModel:
        """Load it aside, as the change has it so far."""
        entry = self.manager.entries.get(id)
        with read_errors():
            found = entry.plan.found if entry else self.manager.files(id)
            plan = make_plan(id, found, change.record, self._store)
        assert plan is not None
        with _load_errors():
            change.loaded = await self.manager.loader.load(plan, number, previous)
        return change.loaded

    def check_id(self, id: str) -> None:
        if id in self.manager.entries:
            return
        if not _NEW_ID.fullmatch(id):
            raise InvalidRequest(
                f"{quote(id)} cannot be a model's id",
                hint="use up to 128 letters, digits, '_', '.' and '-', and start with neither "
                "of the last two",
            )
        for other in self.manager.entries:
            if other.casefold() == id.casefold():
                raise InvalidState(f"{id!r} differs from the model {other!r} only by letter case")

    @asynccontextmanager
    async def changing(self, id: str, what: str) -> AsyncIterator[PendingChange]:
        """Edit the change inside the block. If that or the load raises, nothing is changed."""
        manager = self.manager
        async with self._locked(id):
            state, entry = manager.state, manager.entries.get(id)
            before = entry.plan if entry else None
            found = before.found if before else manager.files(id)
            with read_errors():
                empty = Record(owner=manager.owner, base=await asyncio.to_thread(found.digest))
                records = Records.of(id, found, state, manager.owner)
                applying = records.applying
            served = entry.served if isinstance(entry, ModelEntry) else None
            previous = served.loaded if served else None
            yield (change := PendingChange(records.served or empty, previous))

            record = Record() if change.forgets else change.record
            with read_errors():
                if not record.uploads or not any(old.uploads for old in applying[:1]):
                    data = await asyncio.to_thread(data_digest, found) if record.uploads else None
                    record = record.model_copy(update={"base_data": data})
                after = make_plan(id, found, record, self._store, before=before)
            if before and after:
                record = record.model_copy(update={"traffic": _traffic_after(before, after)})
            prepared = await self._load_aside(before, after, change)
            if change.forgets:
                state = state.replacing(applying, {})
            else:
                # An empty record is kept only where an older one would apply in its place.
                is_empty = record == empty.model_copy(update={"owner": record.owner})
                has_older = len(applying) > 1 or records.carried is not None
                new = {} if is_empty and not has_older else {id: record}
                state = state.replacing(applying[:1], new)
            jobs = []
            if change.ends_jobs:
                jobs = await asyncio.to_thread(self.jobs.of_model, found.ids(id), empty.base)
            try:
                await self._commit(id, what, state, prepared)
            finally:
                if manager.state.revision == state.revision:  # even if a peer did not answer
                    self._end_jobs(jobs, forget=change.forgets)
            if change.makes_resident:
                await manager.entry(id).make_resident()

    @asynccontextmanager
    async def _locked(self, id: str) -> AsyncIterator[None]:
        """Holds the store's lock, with the manager up to date."""
        async with self._store.locked(self._settings.load_timeout_seconds * 2):
            await self.manager.refresh()
            if entry := self.manager.entries.get(id):
                await entry.settled()
            self.manager.require_readable(id)
            await self.require_expected(id)
            with self.manager.loader.watchdog.status.loading():
                yield

    async def _load_aside(
        self, before: Plan | None, after: Plan | None, change: PendingChange
    ) -> LoadedModel | None:
        if after is None or after.unloaded:
            return None
        if before and before.target == after.target and not change.must_load:
            return None
        if after.is_pipeline:
            with _load_errors():
                await self.manager.new_pipeline(after).try_out(afresh=change.must_load)
            return None
        if change.loaded and change.loaded.spec == after.versions[after.default]:
            return change.loaded
        loader = self.manager.loader
        with _load_errors():
            for number in list(after.versions)[:-1] if change.checks_older else ():
                await loader.load(after, number, None)
            return await loader.load(after, after.default, change.previous, afresh=change.must_load)

    async def _commit(self, id: str, what: str, state: State, prepared: LoadedModel | None) -> None:
        writing = asyncio.create_task(asyncio.to_thread(self._store.write, state))
        try:
            await asyncio.shield(writing)
        finally:
            await asyncio.wait([writing])  # if cancelled, keep the lock and the new files
        await self.manager.refresh(prepared=prepared)
        entry = self.manager.entries.get(id)
        if prepared and entry and entry.plan.target == (entry.plan.default, prepared.spec, None):
            await self.manager.loader.record_last_good(
                id, entry.plan.default, prepared, is_default=True
            )
        log.info("model %r: %s is stored", id, what)
        if isinstance(entry, ModelEntry):
            await entry.others.settled()
        await self.manager.pipelines_settled(id)
        # Still under the lock, so that the reply describes this change and not a later one.
        await self.manager.membership.announce(id)

    def _end_jobs(self, jobs: list[JobStatus], *, forget: bool) -> None:
        for status in jobs:
            if forget:
                self.jobs.forget(status.job)
            elif status.state == "running":
                self.jobs.mark(status.job, "cancel")


def _require_no_split(entry: ModelEntry) -> None:
    if entry.plan.traffic.split:
        raise InvalidState(
            f"the traffic of {entry.plan.id!r} is split, and each side must take the same shapes",
            hint="end the split, resize, and set it again",
        )


def _traffic_after(before: Plan, after: Plan) -> Traffic:
    """A shadow ends when it is gone or answers callers. Beside a new default it starts afresh."""
    traffic = after.record.traffic
    if traffic.shadow and not after.may_shadow(traffic.shadow, traffic.split):
        return Traffic(split=traffic.split)
    if traffic.shadow and after.default != before.default:
        return traffic.model_copy(update={"report": new_report()})
    return traffic


@contextmanager
def _load_errors() -> Iterator[None]:
    try:
        yield
    except LoadFailure as failure:
        error = failure.error
        is_unreadable = failure.retry_at and error.status < 500
        raise StorageFailed(str(error)) if is_unreadable else error from None
