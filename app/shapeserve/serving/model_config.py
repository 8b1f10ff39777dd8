"""`ID.toml`: one model's own settings."""

import json
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from shapeserve.errors import InvalidSettings, explain
from shapeserve.serving.settings import Count
from shapeserve.tensors.signature import Signature
from shapeserve.tensors.spec import InputSpec


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Pad(_Table):
    axis: Count
    value: bool | int | float = 0


class InputConfig(_Table):
    shape: list[int] | None = None
    shape_range: list[list[int]] | None = None
    dim_names: list[str] | None = None
    pad: Pad | None = None


class ModelConfig(_Table):
    """A key that is left out takes the server's setting."""

    device: str | None = None
    threads: Count | None = None
    batching: bool | None = None
    max_batch_size: Count | None = None
    hooks: str | None = None  # a path; absolute once the file is read
    inputs: dict[str, InputConfig] = {}

    def input_specs(self, exported: Signature) -> list[InputSpec]:
        return [
            InputSpec(
                exported.input(name).shape.sizes if table.shape is None else table.shape,
                name=name,
                shape_range=table.shape_range,
                dim_names=table.dim_names,
            )
            for name, table in self.inputs.items()
        ]

    def inputs_text(self) -> str:
        """The `inputs` tables in one canonical spelling, to tell later whether they changed."""
        tables = {
            name: table.model_dump(exclude_none=True, exclude={"pad"})
            for name, table in self.inputs.items()
            if table.model_fields_set != {"pad"}
        }
        return json.dumps(tables, sort_keys=True)


def read_config(path: Path) -> ModelConfig:
    try:
        data = path.read_bytes()
        # Windows tools write a BOM, or UTF-16.
        config = ModelConfig.model_validate(tomllib.loads(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise InvalidSettings(f"{path.name}: {error.strerror}") from error
    except ValidationError as error:
        nested = any(len(problem["loc"]) > 2 for problem in error.errors())
        keys = (InputConfig if nested else ModelConfig).model_fields
        raise InvalidSettings(f"{path.name}: {explain(error, list(keys))}") from error
    except ValueError as error:
        raise InvalidSettings(f"{path.name}: {error}") from error
    if config.hooks is None:
        return config
    return config.model_copy(update={"hooks": str(path.parent / config.hooks)})
