"""Make a model's next version, from an upload or from new weights."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shapeserve.errors import InvalidState, ShapeserveError
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.writing import to_bytes
from shapeserve.graph.weights import embed_external_data
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.pending_change import PendingChange
from shapeserve.serving.lifecycle.served_model import LoadedModel, ServedModel
from shapeserve.serving.rollouts.archives import is_archive, unpack
from shapeserve.serving.state.schema import Archive, StoredResize
from shapeserve.serving.state.store import write_chunks, write_whole
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.spec import spec_of


class Terms(NamedTuple):
    stage: bool = False  # it gets no traffic until it is promoted
    force: bool = False  # it may break callers


AT_ONCE = Terms()


async def upload(
    admin: Admin, id: str, chunks: AsyncIterator[bytes], terms: Terms = AT_ONCE
) -> int:
    """A model file, or an archive of its folder. Gives its version."""
    admin.check_id(id)
    manager, archive = admin.manager, None
    manager.upload_target(id)
    with ExitStack() as held:
        file = held.enter_context(manager.store.new_file())
        await write_chunks(chunks, file)
        if is_archive(path := Path(file.name)):
            packed, path = path, held.enter_context(manager.store.new_folder())
            inner = await asyncio.to_thread(unpack, packed, path, manager.settings.max_upload_bytes)
            archive = Archive(folder=path.name, model=inner)
        async with admin.changing(id, "upload") as change:
            admin.check_id(id)
            old = await admin.answering(id)
            number = _add(admin, id, change, path.name, archive, terms)
            new = await admin.load_version(id, change, number, None)
            if old and (resized := await asyncio.to_thread(_with_resize, old.loaded, new)):
                change.update(resizes={**change.record.resizes, number: resized[0]})
                new = await admin.load_version(id, change, number, resized[1])
            if not terms.force:
                await admin.require_compatible(id, new)
    return number


async def update_weights(
    admin: Admin,
    id: str,
    weights: Mapping[str, Array],
    terms: Terms = AT_ONCE,
    job_check: Callable[[ServedModel, str], None] | None = None,
) -> int:
    """Store the default version with these weights as the next, and give its number.

    A training job gives a check, which is called under the lock and may refuse.
    """
    admin.manager.model_entry(id)
    with admin.manager.store.new_file() as file:
        async with admin.changing(id, "weight update") as change:
            served, name = await admin.default(id), Path(file.name).name
            updated = served.loaded.program.origin.file.with_weights(weights)
            if job_check is not None:
                job_check(served, name)
                updated = replace(updated, for_training=True)
            await write_whole(await asyncio.to_thread(_as_one_file, updated), file)
            number = _add(admin, id, change, name, None, terms)
            if resize := served.loaded.spec.resize:
                change.update(resizes={**change.record.resizes, number: resize})
            new = await admin.load_version(id, change, number, None)
            if not terms.force:
                await admin.require_compatible(id, new)
    return number


def _add(
    admin: Admin, id: str, change: PendingChange, name: str, archive: Archive | None, terms: Terms
) -> int:
    manager, record = admin.manager, change.record
    plan = entry.plan if (entry := manager.upload_target(id)) else None
    if terms.stage and (plan is None or plan.unloaded):
        raise InvalidState(
            f"no version of {id!r} serves, so none can be staged beside it",
            hint="load the model, or leave out stage",
        )
    planned = plan.versions if plan and record.imported else {}
    taken = [*dict(manager.files(id).versions), *planned, *record.withdrawn]
    number = max([record.last_version, *taken]) + 1
    change.update(last_version=number, uploads={**record.uploads, number: name}, unloaded=False)
    # A lone file takes the tokenizer and the configs of the version that it follows.
    if archive := archive or (record.archives.get(plan.default) if plan else None):
        change.update(archives={**record.archives, number: archive})
    if terms.stage:
        change.update(staged=[*record.staged, number])
    else:
        change.end_split()
    in_use, most = {number, *change.record.traffic.versions}, manager.settings.keep_versions
    if entry:
        in_use.update(each for each in entry.plan.versions if str(each) in entry.others.pinned)
    if plan and (terms.stage or most > 1):  # it serves on, or a rollback goes to it
        in_use.add(plan.default)
    if plan and terms.stage and most > 1:  # so that candidates never cost the way back
        in_use.add(plan.default_without(plan.default) or number)
    spare = sorted(record.uploads.keys() - in_use, key=lambda each: (each in record.staged, each))
    change.drop_uploads(*spare[: max(len(record.uploads) + 1 - most, 0)])
    return number


def _with_resize(old: LoadedModel, new: LoadedModel) -> tuple[StoredResize, LoadedModel] | None:
    """The resize that is in force, if the new model takes it. It is never forced on that one."""
    if old.spec.resize is None:
        return None
    exported = old.program.origin.exported.inputs
    specs = [spec_of(s) for s in old.program.signature.main_inputs if s != exported[s.name]]
    with suppress(ShapeserveError):
        program = new.program.resized(specs, replace(old.spec.resize.options, force=False))
        resize = new.spec.resize_to_store(program.signature.shapes(), program.options)
        return resize, new.resized_to(program)
    return None


def _as_one_file(model_file: ModelFile) -> bytes:
    """ONNX with no external data, encrypted if the original is."""
    file = replace(model_file, interface=None).read()  # the interface is applied again at load
    embed_external_data(file.model, file.data_dir)
    return to_bytes(file.model, file.cipher)
