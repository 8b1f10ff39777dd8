"""Tell a pipeline's settings file from one for a model that is yet to be uploaded.

It goes by patterns and not by parsing, so that a file with a mistake fails to load and says why.
"""

import os
import re
from functools import lru_cache
from pathlib import Path

from shapeserve.files import stamp
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.sources.source import ModelFiles, UserFile

_STEPS = re.compile(rb"(?im)^[^\w#\n]*(\[ *steps? *\]|steps? *= *\[\s*\{)")
_MODEL = re.compile(rb"\bmodel\W? *=")
_HOOKS = re.compile(rb"""(?m)^[^\w#\n]*hooks? *= *["']([^"'\n]+)""")
_DEFINES = re.compile(
    rb"(?m)^(?:\xef\xbb\xbf)?(?:(?:async +)?def +(\w+)|(\w+) *(?::.*)?=|from \S+ import (.*))"
)


def is_pipeline(found: ModelFiles, settings: ModelSettings, error: str | None, was: bool) -> bool:
    """For an id with no model file. `error` is that of its settings. May raise OSError."""
    if found.is_bystander:
        return False
    if settings.steps or (was and (error or settings.hooks)):
        return True  # a bad edit must show its reason, and leave what serves alone
    hooks = Path(settings.hooks) if settings.hooks else None
    if error and found.config and not found.has_remote_config:
        hooks = _hooks_in(found.config)
    if error and found.config and _has_steps(found.config):
        return True
    return hooks is not None and _has_only_handle(UserFile(hooks, stamp(hooks)))


@lru_cache(maxsize=4096)
def _has_steps(settings: UserFile) -> bool:
    return bool(_STEPS.search(text := _bytes(settings)) and _MODEL.search(text))


@lru_cache(maxsize=4096)
def _hooks_in(settings: UserFile) -> Path | None:
    named = _HOOKS.search(_bytes(settings))
    return settings.path.parent / os.fsdecode(named[1]) if named else None


@lru_cache(maxsize=4096)
def _has_only_handle(hooks: UserFile) -> bool:
    lines = (b" ".join(groups) for groups in _DEFINES.findall(_bytes(hooks)))
    names = set(re.findall(rb"\w+", b" ".join(lines)))
    return b"handle" in names and names.isdisjoint((b"preprocess", b"postprocess"))


def _bytes(file: UserFile) -> bytes:
    """Without its zeros, UTF-16 matches too."""
    content = file.path.read_bytes() if file.stamp else b""
    return content.replace(b"\0", b"").replace(b"\r", b"\n")
