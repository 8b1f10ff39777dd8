"""Triton's load call, which may bring a configuration and the model's files."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from shapeserve.errors import InvalidRequest, TooLarge, quote
from shapeserve.files import inner_path
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.pipelines.entry import PipelineEntry
from shapeserve.serving.sources.triton.config import CONFIG_FILE
from shapeserve.serving.sources.triton.reading import as_json, read_json
from shapeserve.serving.state.schema import Imported
from shapeserve.serving.state.store import read_errors, write_whole

_MAX_FILES = 256  # each is held open until the change is stored
_MAX_PATH = 1024


async def triton_load(
    admin: Admin, id: str, config: str | None, files: Mapping[str, bytes]
) -> None:
    """`config` is a ModelConfig in JSON, and `files` are the model's folder.

    Files replace every version that there was. With neither, the user's folder is served again.
    """
    manager = admin.manager
    if config is None and not files:
        await _load_steps(admin, id, {id})
        async with admin.changing(id, "load") as change:
            found, imported = manager.entry(id).plan.found, change.record.imported
            # Its files stay if nothing else would be left, or if uploads would go with them.
            if imported and (not imported.files or (found.versions and not change.record.uploads)):
                change.drop_import()
            change.serve_again(manager.entry(id))
        return
    admin.check_id(id)
    text, files = await asyncio.to_thread(_check, config, files, manager.settings.max_upload_bytes)
    with ExitStack() as held:
        stored = {}
        for path, content in files.items():
            file = held.enter_context(manager.store.new_file())
            await write_whole(content, file)
            stored[path] = Path(file.name).name
        async with admin.changing(id, "import") as change:
            admin.check_id(id)
            if stored:
                change.drop_versions()
                change.checks_older = True
            else:
                manager.entry(id)
            earlier = change.record.imported.files if change.record.imported else {}
            with read_errors():
                base = manager.files(id).triton_digest()
            imported = Imported(config=text, base=base, files=stored or earlier)
            change.update(imported=imported, unloaded=False)
            change.must_load = True


async def _load_steps(admin: Admin, id: str, seen: set[str]) -> None:
    """As in Triton, loading an ensemble loads the models that it runs."""
    entries = admin.manager.entries
    for step in entry.steps if isinstance(entry := entries.get(id), PipelineEntry) else ():
        if step.model not in seen and step.model in entries and not entries[step.model].is_serving:
            seen.add(step.model)
            await _load_steps(admin, step.model, seen)
            await admin.load(step.model)


def _check(
    config: str | None, files: Mapping[str, bytes], max_bytes: int
) -> tuple[str, dict[str, bytes]]:
    """The configuration as JSON, and the other files by their paths in one spelling."""
    if len(files) > _MAX_FILES:
        raise TooLarge(f"a load takes at most {_MAX_FILES} files, got {len(files)}")
    if sum(map(len, files.values())) > max_bytes:
        raise TooLarge(f"the files are larger than {max_bytes} bytes (--max-upload-bytes)")
    named: dict[str, bytes] = {}
    for key, content in files.items():
        path = inner_path(key) if len(key) <= _MAX_PATH and key.isprintable() else None
        if path is None:
            raise InvalidRequest(
                f"the file {quote(key)} is hidden or lies outside the model's folder",
                hint="name it like '1/model.onnx'",
            )
        if path in named:
            raise InvalidRequest(f"the file {quote(path)} is given twice")
        named[path] = content
    among_files = named.pop(CONFIG_FILE, b"")
    text = as_json(among_files if config is None else config)
    read_json(text)
    return text, named
