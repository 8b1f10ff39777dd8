"""The data that a model is measured on: anything that `predict` takes, or made-up inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from shapeserve.cli.inputs import (
    CsvOptions,
    PromptName,
    TextColumns,
    Truncate,
    format_of,
    holds_photos,
    option,
)
from shapeserve.errors import InvalidRequest
from shapeserve.tasks.tables.formats import Format

_DATA = "Data"


@dataclass(frozen=True)
class DataOptions(CsvOptions):
    data: Annotated[
        Path | None,
        option(_DATA, "Tensors, a file of rows or photos. By default it is made up."),
    ] = None
    rows: Annotated[int | None, option(_DATA, "Use only this many rows or photos.", min=1)] = None
    text: TextColumns = None
    truncate: Truncate = False
    prompt_name: PromptName = None

    def name(self, *, is_text: bool) -> str:
        return str(self.data or f"made-up {'sentences' if is_text else 'inputs'}")

    @property
    def format(self) -> Format | None:
        if self.data is None or holds_photos(self.data):
            return None
        return format_of(self.data, None, has_row_options=bool(self.text) or self.are_given)

    @property
    def kind(self) -> Literal["made-up", "tensors", "rows", "texts", "photos"]:
        if (self.truncate or self.prompt_name) and not self.text:
            raise InvalidRequest("--truncate and --prompt-name need --text")
        if self.data is None or holds_photos(self.data):
            if self.text or self.are_given:
                raise InvalidRequest("an option is for a file of rows, and --data names none")
            return "photos" if self.data else "made-up"
        if self.rows and not self.format:
            raise InvalidRequest("--rows is for a file of rows or for photos, and not for tensors")
        return "texts" if self.text else "rows" if self.format else "tensors"
