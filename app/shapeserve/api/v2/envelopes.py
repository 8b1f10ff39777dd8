"""The protocol's requests. Unknown keys are let through, because KServe's client adds its own."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

Unsigned = Annotated[int, Field(ge=0, lt=2**64)]


class RequestParameters(BaseModel, extra="allow"):
    binary_data_output: bool = False
    timeout: Annotated[Unsigned, Field(description="Microseconds; 0 is none.")] = 0
    priority: Annotated[Unsigned, Field(description="1 is the highest; 0 is the default.")] = 0
    sequence_id: Annotated[StrictInt | str | None, Field(description="0 or empty is none.")] = None
    sequence_start: bool = False
    sequence_end: bool = False


class TensorParameters(BaseModel, extra="allow"):
    shared_memory_region: str | None = None
    shared_memory_byte_size: Unsigned | None = None
    shared_memory_offset: Unsigned = 0


class OutputParameters(TensorParameters):
    binary_data: bool | None = None
    classification: Annotated[Unsigned, Field(description="The best classes, so many.")] = 0


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(BaseModel):
    inputs: Any
    id: str | None = None
    parameters: RequestParameters | None = None
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None


class IndexRequest(BaseModel):
    ready: bool = False


class LoadRequest(BaseModel):
    parameters: Annotated[
        dict[str, Any] | None,
        Field(description="`config`, JSON in a string; files in base64, as `file:1/model.onnx`."),
    ] = None


class RegisterRequest(BaseModel):
    key: str
    offset: Unsigned = 0
    byte_size: Unsigned
