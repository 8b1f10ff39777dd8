"""Inference in the Open Inference Protocol (KServe v2), with Triton's binary tensors."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from shapeserve.api.exchange import Exchange, Reply, json_reply
from shapeserve.api.schemas import read_envelope
from shapeserve.errors import InvalidRequest
from shapeserve.serving.served import Served
from shapeserve.tensors.convert import cast
from shapeserve.tensors.dtypes import STRING, Array
from shapeserve.tensors.signature import Feeds, Port, Signature
from shapeserve.wire.binary import decode_block, encode_block
from shapeserve.wire.json_reply import dumps, encode_data
from shapeserve.wire.json_tensors import declared_dtype, declared_shape, decode_value, named_tensors
from shapeserve.wire.json_text import parse_json, plain
from shapeserve.wire.limits import Limits

_HEADER_LENGTH = b"inference-header-content-length"
# Ignoring one of these would change the answer.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")


class RequestParameters(BaseModel, extra="allow"):
    binary_data_output: bool = False
    timeout: Annotated[int, Field(ge=0, lt=2**64, description="Microseconds; 0 is none.")] = 0


class OutputParameters(BaseModel, extra="allow"):
    binary_data: bool | None = None


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(BaseModel):
    """Unknown keys are let through, because KServe's client adds its own."""

    inputs: Any
    id: str | None = None
    parameters: RequestParameters | None = None
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None


_NO_PARAMETERS = RequestParameters()
_RAW_REQUEST = InferRequest(inputs=[], parameters=RequestParameters(binary_data_output=True))


class OpenInferenceCall:
    def __init__(
        self,
        exchange: Exchange,
        body: bytes,
        limits: Limits,
        model: str | None,
        version: str | None,
    ) -> None:
        self.model, self.version, self._limits = model, version, limits
        length = _json_length(exchange.headers.get(_HEADER_LENGTH), len(body))
        self._is_raw = length == 0 and _HEADER_LENGTH in exchange.headers
        self._blocks = memoryview(body)[length:]
        request = (
            _RAW_REQUEST
            if self._is_raw
            else read_envelope(InferRequest, parse_json(body[:length], limits))
        )
        parameters = request.parameters or _NO_PARAMETERS
        _refuse_unsupported(parameters.model_extra)
        self.timeout_seconds = parameters.timeout / 1e6 or None
        self._id, self._inputs = request.id, request.inputs
        self._all_binary = parameters.binary_data_output
        self._binary: dict[str, bool] = {}
        self.outputs = [output.name for output in request.outputs] if request.outputs else None
        for output in request.outputs or ():
            if output.parameters is not None:
                _refuse_unsupported(output.parameters.model_extra)
                if output.parameters.binary_data is not None:
                    self._binary[output.name] = output.parameters.binary_data

    def decode(self, signature: Signature) -> Feeds:
        if self._is_raw:
            port = signature.only_input()
            return {port.name: _decode_raw(self._blocks, port)}
        inputs, self._inputs = plain(self._inputs), None
        if type(inputs) is not list:
            raise InvalidRequest("'inputs' is a list of tensors, each with a name, shape and data")
        feeds, used = {}, 0
        for name, tensor in named_tensors(inputs).items():
            port = signature.input(name)
            size = _block_size(tensor, name)
            if size is None:
                feeds[name] = decode_value(tensor, port, self._limits)
            else:
                feeds[name] = self._decode_binary(tensor, port, self._blocks[used : used + size])
                used += size
        if used != len(self._blocks):
            raise InvalidRequest(
                f"the inputs declare {used} bytes of binary data, but {len(self._blocks)} follow"
            )
        return feeds

    def _decode_binary(self, tensor: dict[str, Any], port: Port, block: memoryview) -> Array:
        shape = declared_shape(tensor, port, self._limits)
        if shape is None or port.kind != "tensor":
            raise InvalidRequest(f"input {port.name!r}: binary data is for a tensor with a 'shape'")
        dtype = declared_dtype(tensor, port)
        array = decode_block(block, shape, dtype, port.name)
        return array if dtype is port.dtype else cast(array, port.dtype, port.name)

    def encode(self, served: Served, results: Feeds) -> Reply:
        outputs, blocks = [], []
        for name, value in results.items():
            if value is None:
                continue
            if not isinstance(value, np.ndarray):
                raise InvalidRequest(f"output {name!r} is not a tensor; use /predict", tensor=name)
            datatype = served.signature.outputs[name].dtype.protocol_name
            output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": value.shape}
            if self._binary.get(name, self._all_binary):
                blocks.append(encode_block(value))
                output["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                output["data"] = encode_data(value.ravel())
            outputs.append(output)
        document = {"model_name": served.id, "model_version": served.version, "outputs": outputs}
        if self._id is not None:
            document["id"] = self._id
        if not blocks:
            return json_reply(document)
        head = dumps(document)
        headers = [
            (b"content-type", b"application/octet-stream"),
            (_HEADER_LENGTH, b"%d" % len(head)),
        ]
        return Reply(b"".join([head, *blocks]), headers)


def _json_length(header: bytes | None, body_length: int) -> int:
    if header is None:
        return body_length
    if not (header.isdigit() and len(header) < 20 and int(header) <= body_length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be a number from 0 to {body_length}, "
            "the length of the body"
        )
    return int(header)


def _refuse_unsupported(parameters: dict[str, Any] | None) -> None:
    for key in _UNSUPPORTED:
        if parameters and parameters.get(key):
            raise InvalidRequest(f"the parameter {key!r} is not supported")


def _block_size(tensor: dict[str, Any], name: str) -> int | None:
    parameters = tensor.get("parameters")
    if parameters is None:
        return None
    if type(parameters) is not dict:
        raise InvalidRequest(f"input {name!r}: 'parameters' must be an object", tensor=name)
    _refuse_unsupported(parameters)
    size = parameters.get("binary_data_size")
    if size is not None and (type(size) is not int or size < 0 or plain(tensor.get("data"))):
        message = f"input {name!r}: 'binary_data_size' is a number of bytes, in place of 'data'"
        raise InvalidRequest(message, tensor=name)
    return size


def _decode_raw(block: memoryview, port: Port) -> Array:
    """A body with no JSON is the only input: one row, with at most one other free dim."""
    sizes = list(port.shape.sizes if port.shape.sizes is not None else [-1])
    if port.kind == "tensor" and port.dtype is STRING:
        return cast(np.full([1] * len(sizes), bytes(block), object), STRING, port.name)
    if sizes.count(-1) > 1 and sizes[0] == -1:
        sizes[0] = 1
    if sizes.count(-1) > 1 or port.kind != "tensor":
        raise InvalidRequest(f"a raw body cannot say which shape {port.name!r} has; add the JSON")
    known = math.prod(size for size in sizes if size >= 0) * port.dtype.numpy.itemsize
    shape = tuple(size if size >= 0 else len(block) // (known or 1) for size in sizes)
    return decode_block(block, shape, port.dtype, port.name)
