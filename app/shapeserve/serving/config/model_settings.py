"""One model's own settings, from its `ID.toml` or translated from another server's format."""

import json
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Set
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from shapeserve.errors import InvalidSettings, explain, quote
from shapeserve.files import inner_path
from shapeserve.graph.columns import ColumnFacts
from shapeserve.graph.interface import Interface
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.config.settings import Count, Seconds
from shapeserve.serving.config.state_settings import Control, StateSettings
from shapeserve.serving.config.step_settings import MAX_STEPS, StepSettings
from shapeserve.tasks.classes import Activation
from shapeserve.tasks.images.options import ImageOptions
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.text.options import TextOptions
from shapeserve.tensors.signature import Signature
from shapeserve.tensors.spec import InputSpec
from shapeserve.text import read_text

_MAX_BYTES = 64 << 20  # it may list labels
_OF_A_PIPELINE = {
    "steps",
    "outputs",
    "hooks",
    "labels",
    "columns",
    "categories",
    "sequence_idle_seconds",
}
_NOT_OF_A_SHAPE = {"pad", "image", "force", "row_by_row"}

Labels: TypeAlias = list[str] | str  # or a path, which is absolute once the file is read


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Pad(_Table):
    axis: Count
    value: bool | int | float = 0


class _Resizing(_Table):
    """A resize's options stand above the input tables, or in any of them."""

    force: bool = False
    row_by_row: bool | None = None


class InputSettings(_Resizing):
    shape: list[int] | None = None
    shape_range: list[list[int]] | None = None
    dim_names: list[str] | None = None
    pad: Pad | None = None
    image: ImageOptions | None = None

    @property
    def sets_shape(self) -> bool:
        return not self.model_fields_set or bool(self.model_fields_set - _NOT_OF_A_SHAPE)


class SettingsFile(_Resizing, TextOptions):
    """The keys of `ID.toml`. A key that is left out takes the server's setting."""

    source: str | None = Field(default=None, repr=False)  # a URL, which may hold a secret
    device: str | None = None
    threads: Count | None = None
    batching: bool | None = None
    max_batch_size: Count | None = None
    precision: Literal["float32", "int8"] = "float32"
    precision_tolerance: float = Field(default=0.1, gt=0)
    hooks: str | None = None  # a path; absolute once the file is read
    custom_op_libraries: list[str] = []  # likewise
    labels: Labels | dict[str, Labels] | None = None
    columns: list[str] | dict[str, str | list[str]] | None = None
    categories: dict[str, list[str] | list[int] | Literal["codes"]] = {}  # by column
    activation: Activation | None = None  # of a model that classifies photos
    inputs: dict[str, InputSettings] = {}
    state: dict[str, StateSettings] = {}  # by input, or by a pattern of inputs
    sequence_idle_seconds: Seconds | None = None
    steps: list[StepSettings] = Field(default=[], max_length=MAX_STEPS)
    outputs: list[str] = []  # of a pipeline

    @field_validator("state", mode="before")
    @classmethod
    def _read_state(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if not isinstance(value, str | dict | StateSettings):
                if name in cls.model_fields:
                    raise ValueError(f"write {name} above [state], or it belongs to that table")
                raise ValueError(f"{quote(name)} needs the name of the output that feeds it")
            if isinstance(value, dict) and "output" not in value and _is_dotted(value):
                raise ValueError(f'put a name with dots in quotes, as in "{name}.0" = "OUTPUT"')
        return {name: {"output": v} if isinstance(v, str) else v for name, v in given.items()}

    @field_validator("columns", mode="wrap")
    @classmethod
    def _explain_columns(cls, columns: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(columns)
        except ValidationError:
            raise ValueError("expected a list of names, or a table of those by input") from None

    @field_validator("categories", mode="wrap")
    @classmethod
    def _explain_categories(cls, given: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(
                'expected, by column, a list of texts or of integers, or "codes"'
            ) from None

    @field_validator("labels", mode="wrap")
    @classmethod
    def _explain_labels(cls, labels: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(labels)
        except ValidationError:
            raise ValueError(
                "expected a list of strings, a file's name, or a table of those by output"
            ) from None

    def layout(self, signature: Signature, facts: ColumnFacts) -> Layout:
        return Layout(signature, facts, self.columns, self.categories)

    @property
    def resize_options(self) -> ResizeOptions:
        tables = [self, *self.inputs.values()]
        choices = (table.row_by_row for table in tables if table.row_by_row is not None)
        return ResizeOptions(any(table.force for table in tables), next(choices, None))

    def input_specs(self, exported: Signature) -> list[InputSpec]:
        tensors = [exported.input(name) for name in self.inputs]
        return [
            InputSpec(
                tensor.shape.sizes if table.shape is None else table.shape,
                name=tensor.name,
                shape_range=table.shape_range,
                dim_names=table.dim_names,
            )
            for tensor, table in zip(tensors, self.inputs.values(), strict=True)
            if table.sets_shape
        ]

    def inputs_text(self) -> str:
        """The `inputs` tables in one canonical spelling, to tell later whether they changed."""
        tables = {
            name: table.model_dump(exclude_none=True, exclude=_NOT_OF_A_SHAPE)
            for name, table in self.inputs.items()
            if table.sets_shape
        }
        return json.dumps(tables, sort_keys=True)


class DeclaredTensors(ABC):
    """Inputs and outputs as a configuration lists them, which may differ from the graph's."""

    @property
    @abstractmethod
    def interface(self) -> Interface:
        """The edits that give the graph these tensors."""

    @abstractmethod
    def narrow_inputs(self, exported: Signature) -> Signature:
        """The inputs that both the configuration and the graph admit. A contradiction raises."""

    @abstractmethod
    def narrow_outputs(self, signature: Signature) -> Signature:
        """With the declared sizes for the output dims that the graph leaves open."""

    @abstractmethod
    def narrow_pipeline(self, derived: Signature) -> Signature:
        """Both of those, for what a pipeline's steps give."""

    @abstractmethod
    def inputs_text(self) -> str:
        """All that decides the inputs' shapes, to tell later whether it changed."""


class ModelSettings(SettingsFile, arbitrary_types_allowed=True):
    """Adds what `ID.toml` has no key for, and a translated configuration may set."""

    declared: DeclaredTensors | None = None
    has_batch_axis: bool | None = None  # whether clients are told of one; None goes by the shapes
    why_unbatched: str | None = None  # if `batching` is false
    instances: int = 1  # runs at once, over all workers
    max_queue: int | None = None
    priority_levels: int = 0  # 0 takes any priority, and puts the requests without one last
    default_priority: int = 0
    label_files: dict[str, Path] = {}  # by output; `labels` wins
    keeps_versions_loaded: bool = False  # older ones, once they have been asked for
    controls: tuple[Control, ...] | None = None  # if it takes sequences, even with no state

    @property
    def is_stateful(self) -> bool:
        return bool(self.state) or self.controls is not None


_TABLES: dict[object, type[BaseModel]] = {
    "inputs": InputSettings,
    "state": StateSettings,
    "steps": StepSettings,
}


def read_settings(path: Path) -> ModelSettings:
    text = read_text(path, _MAX_BYTES)
    try:
        config = ModelSettings(**dict(SettingsFile.model_validate(given := tomllib.loads(text))))
    except ValidationError as error:
        tables = (_TABLES.get(p["loc"][0]) for p in error.errors() if len(p["loc"]) > 2)
        keys = next(filter(None, tables), SettingsFile).model_fields
        if any(problem["loc"][2:-1] == ("image",) for problem in error.errors()):
            keys = ImageOptions.model_fields
        raise InvalidSettings(f"{path.name}: {explain(error, list(keys))}") from error
    except ValueError as error:
        raise InvalidSettings(f"{path.name}: {error}") from error
    if isinstance(config.labels, dict):
        located = {output: _locate(labels, path) for output, labels in config.labels.items()}
        config = config.model_copy(update={"labels": located})
    elif config.labels is not None:
        config = config.model_copy(update={"labels": _locate(config.labels, path)})
    if len({table.row_by_row for table in (config, *config.inputs.values())} - {None}) > 1:
        raise InvalidSettings(f"{path.name}: row_by_row is both true and false; give it once")
    _check_pipeline(config, given.keys(), path.name)
    hooks = None if config.hooks is None else str(path.parent / config.hooks)
    libraries = [str(path.parent / library) for library in config.custom_op_libraries]
    return config.model_copy(update={"hooks": hooks, "custom_op_libraries": libraries})


def _is_dotted(table: dict[str, object]) -> bool:
    """Whether TOML made it from a key with dots, rather than from a misspelt `output`."""
    return not any(get_close_matches(key, StateSettings.model_fields) for key in table)


def _check_pipeline(config: ModelSettings, keys: Set[str], file: str) -> None:
    if config.outputs and not config.steps:
        raise InvalidSettings(f"{file}: `outputs` is for a pipeline, which has [[steps]]")
    if config.steps and not config.outputs:
        hint = 'write outputs = ["NAME"] above the first [[steps]]'
        raise InvalidSettings(f"{file}: a pipeline needs `outputs`", hint=hint)
    if config.steps and (others := sorted(keys - _OF_A_PIPELINE)):
        hint = "set it for the model of a step"
        raise InvalidSettings(f"{file}: a pipeline takes no `{others[0]}`", hint=hint)


def _locate(labels: Labels, settings: Path) -> Labels:
    if isinstance(labels, list):
        return labels
    if (name := inner_path(labels)) is None:
        raise InvalidSettings(
            f"{settings.name}: labels {quote(labels)} is hidden or lies outside this file's folder"
        )
    return str(settings.parent / name)
