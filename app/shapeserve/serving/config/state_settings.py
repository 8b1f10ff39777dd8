"""The `[state]` of `ID.toml`, and what Triton's `sequence_batching` adds to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class StateSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    output: str
    shape: list[Annotated[int, Field(ge=-1)]] | None = None  # at the start; -1 is the batch
    returned: bool = False  # callers get the output too


class DeclaredState(StateSettings):
    file: Path | None = None  # one row's raw bytes, in place of zeros


@dataclass(frozen=True)
class Control:
    """An input through which the server tells the model about the sequence."""

    input: str
    kind: Literal["start", "end", "ready", "id"]
    values: tuple[float, ...] = ()  # for false and true
