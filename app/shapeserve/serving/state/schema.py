"""The stored format: everything that the API has changed. Later releases must go on reading it."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.tensors.shapes import Dim, Shape

FORMAT = 2  # format 1 lacks only `archives`, `staged` and `traffic`, so it reads as it is
FOLDER = "."  # the owner of what is stored while a folder is served

STORED_FILE = r"^[0-9a-f]{32}\.model$"
_StoredFile = Annotated[str, Field(pattern=STORED_FILE)]


def owner_of(served: Path) -> str:
    """Whose changes a server of this path makes and sees. The same wherever it is mounted."""
    return FOLDER if served.is_dir() else served.name


def new_report() -> str:
    return secrets.token_hex(8)


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StoredDim(_Stored):
    min: Annotated[int, Field(ge=0)]
    max: int | None
    name: str | None


class StoredResize(_Stored):
    shapes: dict[str, list[StoredDim] | None]  # by input; None is unknown rank
    config_inputs: str  # the `inputs` tables of ID.toml that it was made under
    triton_inputs: str = ""  # likewise, the inputs of a Triton configuration
    force: bool = False
    row_by_row: bool | None = None

    @classmethod
    def of(
        cls,
        shapes: Mapping[str, Shape],
        options: ResizeOptions,
        config_inputs: str,
        triton_inputs: str,
    ) -> "StoredResize":
        stored = {
            name: None
            if shape.dims is None
            else [StoredDim(min=dim.low, max=dim.high, name=dim.name) for dim in shape.dims]
            for name, shape in shapes.items()
        }
        return cls(
            shapes=stored,
            config_inputs=config_inputs,
            triton_inputs=triton_inputs,
            **asdict(options),
        )

    @property
    def options(self) -> ResizeOptions:
        return ResizeOptions(self.force, self.row_by_row)

    def input_shapes(self) -> dict[str, Shape]:
        return {
            name: Shape(None if dims is None else tuple(Dim(d.min, d.max, d.name) for d in dims))
            for name, dims in self.shapes.items()
        }


class Imported(_Stored):
    """What came with Triton's load. It stands in for the user's config.pbtxt."""

    config: str  # a ModelConfig in JSON
    base: str | None  # the digest of that config.pbtxt at the time
    files: dict[str, _StoredFile] = {}  # by path; if there are any, they replace the user's


class Archive(_Stored):
    """An upload that was a whole folder."""

    folder: _StoredFile
    model: Annotated[str, Field(pattern=r"^([^./][^/]*/)*[^./][^/]*$")]  # its path in there


class Traffic(_Stored):
    """Where the requests go that name no version."""

    split: dict[int, float] = {}  # percentages
    shadow: int | None = None
    report: Annotated[str, Field(pattern="^[0-9a-f]{16}$")] | None = None  # the shadow's folder

    @property
    def versions(self) -> set[int]:
        return {*self.split, *filter(None, [self.shadow])}


class Record(_Stored):
    """The changes to one model."""

    owner: str | None = None  # a record without one applies to every owner
    base: str | None = None  # the digest of the user's files when the changes were made
    base_data: str | None = None  # likewise of their external data; it counts if there are uploads
    last_version: int = 0  # numbers are not used twice, even after a rollback
    uploads: dict[int, _StoredFile] = {}
    resizes: dict[int, StoredResize] = {}
    withdrawn: list[int] = []  # versions among the user's files that were deleted through the API
    unloaded: bool = False
    imported: Imported | None = None
    # An upload is that archive's folder, or a lone file that takes its tokenizer and configs.
    archives: dict[int, Archive] = {}
    staged: list[int] = []  # the default is the newest version that is not among these
    traffic: Traffic = Traffic()

    def files(self) -> set[str]:
        imported = self.imported.files.values() if self.imported else ()
        return {*self.uploads.values(), *imported, *(a.folder for a in self.archives.values())}


class State(_Stored):
    """An id has a record for each owner, and for each content that the user's files have had."""

    format: int = FORMAT
    revision: int = 0
    models: dict[str, Record] = {}  # the record that was changed last
    set_aside: dict[str, list[Record]] = {}  # the others, newest first

    @field_validator("set_aside", mode="before")
    @classmethod
    def _as_lists(cls, stored: object) -> object:
        """Release 0.1.0 wrote one record for each id, and not a list."""
        if not isinstance(stored, dict):
            return stored
        return {id: kept if isinstance(kept, list) else [kept] for id, kept in stored.items()}

    def ids(self) -> list[str]:
        return sorted({*self.models, *self.set_aside})

    def records(self, id: str) -> list[Record]:
        return [*([self.models[id]] if id in self.models else []), *self.set_aside.get(id, [])]

    def files(self) -> set[str]:
        return {file for id in self.ids() for record in self.records(id) for file in record.files()}

    def reports(self) -> set[str | None]:
        return {record.traffic.report for id in self.ids() for record in self.records(id)}

    def replacing(self, old: Collection[Record], new: Mapping[str, Record]) -> "State":
        """The next revision. Every record but these very `old` ones stays."""
        models, set_aside = {}, {}
        for id in sorted({*self.ids(), *new}):
            records = [new[id]] if id in new else []
            records += [kept for kept in self.records(id) if all(kept is not r for r in old)]
            if records:
                models[id] = records.pop(0)
            if records:
                set_aside[id] = records
        return State(revision=self.revision + 1, models=models, set_aside=set_aside)
