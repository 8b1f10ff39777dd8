"""The request and reply bodies of the native API. Tensor data passes through them untouched."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator

from shapeserve.errors import quote
from shapeserve.tensors.signature import TensorSpec
from shapeserve.tensors.spec import spec_of


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class SequenceRequest(Schema):
    """For a model that keeps state."""

    id: str | StrictInt | None = None
    """May be left out if this one request both starts and ends the sequence."""
    start: StrictBool = False
    end: StrictBool = False

    @model_validator(mode="before")
    @classmethod
    def _explain(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError('expected an object, such as {"id": "a", "start": true}')
        if type(id := given.get("id")) not in (str, int, type(None)):
            raise ValueError(f"an id is a text or a whole number, got {quote(id)}")
        return given


class PredictRequest(Schema):
    inputs: Any
    """Tensors by name; a list of tensors that each have a `name`; or the only input's tensor."""
    model: str | None = None
    version: str | StrictInt | None = None
    outputs: Annotated[list[str], Field(fail_fast=True)] | None = None
    sequence: SequenceRequest | None = None


class ResizeRequest(Schema):
    inputs: dict[str, Any] | list[Any]
    """Shapes by input name, or a list of specs with `name`, `shape` and `shape_range`."""
    force: bool = False
    """Accept a constant that may be a size which the exporter folded."""
    row_by_row: bool | None = None
    """Whether an axis 0 that the file fixes at one is a batch of separate rows."""


class ShapesRequest(Schema):
    inputs: dict[str, Any] | list[Any] = {}
    """As for a resize."""
    values: dict[str, Any] = {}
    """Tensors for the inputs whose values decide a shape, such as TopK's `k`."""
    force: bool = False
    """Taken so that a resize's body can be sent here. It changes no shape."""
    row_by_row: bool | None = None


class ExportRequest(Schema):
    version: str | StrictInt | None = None
    quantization_type: Literal[0, 1, 2] = 0
    """1 stores the weights as int8."""
    output_tensor_names: list[str] | None = None
    """Cut the graph at these tensors."""
    encrypt: bool = False
    """Encrypt with the server's first key. An encrypted model always is, with its own."""
    enc_key: Annotated[str, Field(pattern="^([0-9a-fA-F]{16}){2,4}$")] | None = None
    """Encrypt with this key, in hex."""
    enc_mode: Literal["AES-GCM", "AES-CBC"] | None = None


class TensorInfo(Schema):
    name: str
    dtype: str
    shape: list[int] | None
    """-1 is a free dim, and null is an unknown rank."""
    dim_names: list[str | None] | None = None
    shape_range: list[list[int]] | None = None
    kind: Literal["sequence", "map"] | None = None
    optional: bool | None = None
    labels: list[str] | list[int] | None = None
    columns: list[str] | None = None
    """The columns of a table that make this input, if they are not named as it is."""

    @classmethod
    def of(cls, tensor: TensorSpec, columns: tuple[str, ...] | None = None) -> Self:
        fields = spec_of(tensor).model_dump(exclude={"stop_gradient"}) | {
            "kind": None if tensor.kind == "tensor" else tensor.kind,
            "optional": tensor.optional or None,
            "labels": tensor.labels,
            "columns": columns,
        }
        return cls(**{key: v for key, v in fields.items() if v is not None or key == "shape"})


class Shapes(Schema):
    outputs: list[TensorInfo]


class Deleted(Schema):
    id: str
    state: Literal["deleted"]
    persistent: bool


class ErrorReply(Schema):
    """Further fields, such as `tensor`, `axis`, `expected` and `got`, depend on the `code`."""

    model_config = ConfigDict(extra="allow")

    error: str
    code: str
