"""Triton's model repository extension: the index, and loads that may bring their own files."""

import asyncio
from collections.abc import Mapping
from typing import Any

from shapeserve.api.v2.metadata import Document, version_state
from shapeserve.errors import InvalidRequest, quote
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.lifecycle.manager import ModelManager
from shapeserve.serving.lifecycle.triton_load import triton_load
from shapeserve.serving.pipelines.entry import Entry
from shapeserve.wire.binary import decode_base64

_FILE = "file:"
_STATES = {"ready": "READY", "loading": "LOADING"}


def index(manager: ModelManager, *, only_ready: bool) -> list[Document]:
    listed = (
        _listing(entry, str(number))
        for entry in manager.entries.values()
        for number in entry.plan.versions
    )
    return [each for each in listed if each["state"] == "READY" or not only_ready]


def _listing(entry: Entry, version: str) -> Document:
    state = version_state(entry, version)
    listing = {
        "name": entry.plan.id,
        "version": version,
        "state": _STATES.get(state, "UNAVAILABLE"),
    }
    if state not in _STATES:
        listing["reason"] = str(entry.failure.error) if entry.failure else state
    return listing


async def load(admin: Admin, id: str, parameters: Mapping[str, Any]) -> None:
    """A file is bytes, or base64 where the transport has only text."""
    for key in parameters:
        if key != "config" and not key.startswith(_FILE):
            hint = "a load takes 'config', and files as in 'file:1/model.onnx'"
            raise InvalidRequest(f"unknown parameter {quote(key)}", hint=hint)
    if not isinstance(config := parameters.get("config"), str | None):
        raise InvalidRequest("the parameter 'config' is a string that holds JSON")
    await triton_load(admin, id, config, await asyncio.to_thread(_files, parameters))


def _files(parameters: Mapping[str, Any]) -> dict[str, bytes]:
    files = {}
    for key, content in parameters.items():
        if key.startswith(_FILE):
            try:
                is_raw = isinstance(content, bytes)
                files[key.removeprefix(_FILE)] = content if is_raw else decode_base64(content)
            except ValueError:
                raise InvalidRequest(f"the parameter {quote(key)} is not base64") from None
    return files
