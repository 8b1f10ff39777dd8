"""One flat set of training settings, as a request or a command line gives them."""

from collections.abc import Mapping
from typing import Any

from shapeserve.errors import InvalidSettings, quote, suggest
from shapeserve.runtime.training.config import FitCfg, TrainCfg


def split_settings(settings: Mapping[str, Any]) -> tuple[TrainCfg, FitCfg]:
    known = [*TrainCfg.model_fields, *FitCfg.model_fields]
    for key in settings.keys() - set(known):
        raise InvalidSettings(f"unknown setting {quote(key)}", hint=suggest(key, known, "settings"))
    return (
        TrainCfg(**{k: v for k, v in settings.items() if k in TrainCfg.model_fields}),
        FitCfg(**{k: v for k, v in settings.items() if k in FitCfg.model_fields}),
    )
