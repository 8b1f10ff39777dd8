"""The stored format: everything that the API has changed. Later releases must go on reading it."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from shapeserve.tensors.shapes import Dim, Shape

FORMAT = 1

_StoredFile = Annotated[str, Field(pattern=r"^[0-9a-f]{32}\.model$")]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class StoredDim(_Stored):
    min: Annotated[int, Field(ge=0)]
    max: int | None
    name: str | None


class StoredResize(_Stored):
    shapes: dict[str, list[StoredDim] | None]  # by input; None is unknown rank
    config_inputs: str  # the `inputs` tables of ID.toml that it was made under
    # Likewise, the inputs of a Triton configuration. None is from before those were read.
    triton_inputs: str | None = None

    @classmethod
    def of(
        cls, shapes: Mapping[str, Shape], config_inputs: str, triton_inputs: str
    ) -> "StoredResize":
        stored = {
            name: None
            if shape.dims is None
            else [StoredDim(min=dim.low, max=dim.high, name=dim.name) for dim in shape.dims]
            for name, shape in shapes.items()
        }
        return cls(shapes=stored, config_inputs=config_inputs, triton_inputs=triton_inputs)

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


class Record(_Stored):
    """The changes to one model."""

    base: str | None = None  # the digest of the user's files when the changes were made
    last_version: int = 0  # numbers are not used twice, even after a rollback
    uploads: dict[int, _StoredFile] = {}
    resizes: dict[int, StoredResize] = {}
    withdrawn: list[int] = []  # versions among the user's files that were deleted through the API
    unloaded: bool = False
    imported: Imported | None = None

    def files(self) -> set[str]:
        return {*self.uploads.values(), *(self.imported.files.values() if self.imported else ())}


class State(_Stored):
    format: int = FORMAT
    revision: int = 0
    models: dict[str, Record] = {}
    # For each id, the last changes that lost to a changed file.
    set_aside: dict[str, Record] = {}

    def files(self) -> set[str]:
        records = (*self.models.values(), *self.set_aside.values())
        return {file for record in records for file in record.files()}

    def with_record(self, id: str, record: Record | None, *, outdated: bool) -> "State":
        """The next revision. The previous record is set aside if it is `outdated`."""
        models, set_aside = dict(self.models), dict(self.set_aside)
        previous = models.pop(id, None)
        if previous is not None and outdated:
            set_aside[id] = previous
        if record is not None and record != Record(base=record.base):
            models[id] = record
        return State(revision=self.revision + 1, models=models, set_aside=set_aside)
