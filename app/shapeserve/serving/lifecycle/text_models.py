"""Find the model that a request for text means."""

import asyncio

from shapeserve.errors import InvalidRequest, listing
from shapeserve.serving.lifecycle.entry import ModelEntry
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.tasks.text.options import Task


async def choose_text_model(manager: ModelManager, name: str | None, task: Task) -> str | None:
    """An id, or else `name` as it is, so that looking it up explains what is wrong."""
    entries = manager.entries
    if name in entries or (name is None and len(entries) <= 1):
        return name
    if name is not None:
        return _by_hub_name(manager, name) or name
    models = (entry for entry in entries.values() if isinstance(entry, ModelEntry))
    described = [e for e in models if e.plan.versions[e.plan.default].text_files]
    described = [entry for entry in described if not entry.plan.unloaded]
    for entry in described:
        if entry.summary is None:
            await asyncio.create_task(entry.read_summary())
    # One that has not loaded may do the task too, and a request must not go to another meanwhile.
    fitting = [entry for entry in described if _may_do(entry, task)] or described
    if len(fitting) == 1:
        return fitting[0].plan.id
    ids = listing([entry.plan.id for entry in fitting])
    hint = f"those for text are {ids}" if fitting else "none has a tokenizer.json beside it"
    raise InvalidRequest(f"say which 'model' should {task}", hint=hint)


def _by_hub_name(manager: ModelManager, name: str) -> str | None:
    """A folder or a file may stand for ORG/NAME too, if its id is NAME."""
    for id, entry in manager.entries.items():
        if name in entry.plan.found.hub_names:
            return id
    entry_or_none = manager.entries.get(id := name.partition("/")[2])
    return id if entry_or_none and not entry_or_none.plan.found.hub_names else None


def _may_do(entry: ModelEntry, task: Task) -> bool:
    if entry.summary is None:
        return True
    return entry.summary.text is not None and entry.summary.text.task == task
