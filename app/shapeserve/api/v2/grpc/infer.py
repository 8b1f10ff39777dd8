"""Inference over gRPC: tensors come raw, typed or in shared memory, and go back raw."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from shapeserve.api.core.envelopes import read_envelope
from shapeserve.api.core.replies import MAX_WHOLE_BYTES, LongBody, Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.v2.envelopes import InferRequest
from shapeserve.api.v2.grpc.messages import field_head, parameter_values, parse_inference
from shapeserve.api.v2.grpc.schema import INFERENCE
from shapeserve.api.v2.infer import InferCall, Tensor
from shapeserve.errors import InvalidRequest, ShapeMismatch, TooLarge, quote
from shapeserve.protos import Message
from shapeserve.serving.servable import Servable
from shapeserve.tensors.convert import MAX_RANK, cast
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors, TensorSpec
from shapeserve.wire import Body
from shapeserve.wire.binary import view_block
from shapeserve.wire.json_tensors import reading_dtype

_Response = INFERENCE["ModelInferResponse"]
_StreamResponse = INFERENCE["ModelStreamInferResponse"]
_INFER_RESPONSE, _RAW_OUTPUT = 2 << 3 | 2, 6 << 3 | 2  # tags of fields with a length
_Blocks = list[bytes | memoryview]

_CONTENTS = {
    "bool_contents": np.bool_,
    "int_contents": np.int32,
    "int64_contents": np.int64,
    "uint_contents": np.uint32,
    "uint64_contents": np.uint64,
    "fp32_contents": np.float32,
    "fp64_contents": np.float64,
    "bytes_contents": object,
}


class GrpcCall(InferCall):
    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        self._message: Any = parse_inference(body)
        message = self._message.envelope
        self.model, self.version = message.model_name, message.model_version or None
        self._id = message.id
        if message.parameters or message.outputs:
            outputs = [
                {"name": output.name, "parameters": parameter_values(output.parameters) or None}
                for output in message.outputs
            ]
            options = {"parameters": parameter_values(message.parameters), "outputs": outputs}
            self._read_options(read_envelope(InferRequest, {"inputs": None, **options}))

    def decode(self, servable: Servable) -> Tensors:
        (message, blocks, contents), self._message = self._message, None
        feeds: Tensors = {}
        raw = iter(blocks) if blocks else None
        for given, pieces in zip(message.inputs, contents, strict=True):
            spec = servable.signature.input(given.name)
            if spec.name in feeds:
                raise InvalidRequest(f"input {quote(spec.name)} is given twice", tensor=spec.name)
            typed = (field for piece in pieces for field in piece.ListFields())
            feeds[spec.name] = self._decode_input(given, spec, raw, typed)
        if raw is not None and next(raw, None) is not None:
            raise InvalidRequest("'raw_input_contents' has more entries than there are inputs")
        return feeds

    def _decode_input(
        self,
        given: Message,
        spec: TensorSpec,
        raw: Iterator[memoryview] | None,
        typed: Iterator[Message],
    ) -> Array:
        name = spec.name
        tensor = {"datatype": given.datatype or None, "shape": given.shape[: MAX_RANK + 1]}
        if has_typed := next(typed, None):
            typed = chain([has_typed], typed)
        if given.parameters:
            block = self._shared_block(name, parameter_values(given.parameters), bool(has_typed))
            if block is not None:
                return self._decode_binary(tensor, spec, block)
        if raw is None:
            return self._decode_typed(tensor, spec, typed)
        if has_typed or (content := next(raw, None)) is None:
            raise InvalidRequest(
                f"input {name!r}: with 'raw_input_contents', each input has one entry there "
                "and no 'contents'",
                tensor=name,
            )
        return self._decode_binary(tensor, spec, content)

    def _decode_typed(self, tensor: Tensor, spec: TensorSpec, typed: Iterator[Message]) -> Array:
        name, shape, dtype = spec.name, self._shape(tensor, spec), reading_dtype(tensor, spec)
        count, found, parts = math.prod(shape), 0, list[Array]()
        for field, values in typed:
            kind = _CONTENTS[field.name]
            if parts and parts[0].dtype != kind:
                raise InvalidRequest(f"input {name!r} has contents of several types", tensor=name)
            if (found := found + len(values)) <= count or not parts:
                parts.append(np.array(list(values) if kind is object else values, kind))
        if found != count:
            raise ShapeMismatch(
                f"input {name!r}: shape {list(shape)} holds {count} elements, "
                f"but the contents have {found}",
                tensor=name,
            )
        array = np.concatenate(parts or [np.array([], object)]).reshape(shape)
        array = cast(array, dtype, name)
        return array if dtype is spec.dtype else cast(array, spec.dtype, name)

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        return _reply(self._serialised(_Response(), servable, results))

    def _serialised(self, response: Message, servable: Servable, results: Tensors) -> _Blocks:
        """The tensors are added by hand, since protobuf would copy them three times."""
        response.model_name, response.model_version = servable.id, servable.version
        response.id = self._id
        blocks: _Blocks = []
        for tensor, array in self._tensors(servable, results):
            response.outputs.add(**tensor)
            block = b"" if array is None else view_block(array)
            blocks += field_head(_RAW_OUTPUT, len(block)), block
        return [response.SerializeToString(), *blocks]


class StreamedCall(GrpcCall):
    def encode(self, servable: Servable, results: Tensors) -> Reply:
        blocks = self._serialised(_last_for_its_request().infer_response, servable, results)
        return _reply([field_head(_INFER_RESPONSE, sum(map(len, blocks))), *blocks])


def _reply(blocks: _Blocks) -> Reply:
    is_long = sum(map(len, blocks)) > MAX_WHOLE_BYTES
    return Reply(LongBody.of(*blocks) if is_long else b"".join(blocks))


def streamed_failure(body: bytes, message: str) -> bytes:
    response = _last_for_its_request()
    response.error_message = message.encode(errors="backslashreplace").decode()
    with suppress(InvalidRequest, TooLarge):
        response.infer_response.id = parse_inference(body).envelope.id
    encoded: bytes = response.SerializeToString()
    return encoded


def _last_for_its_request() -> Message:
    response = _StreamResponse()
    response.infer_response.parameters["triton_final_response"].bool_param = True
    return response
