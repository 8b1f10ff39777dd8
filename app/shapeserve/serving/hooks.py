"""The operator's own code around a model: `preprocess` and `postprocess`."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Hooks:
    preprocess: Callable[..., Any] | None
    postprocess: Callable[..., Any] | None


def load_hooks(path: Path) -> Hooks:
    names = runpy.run_path(str(path))
    return Hooks(names.get("preprocess"), names.get("postprocess"))
