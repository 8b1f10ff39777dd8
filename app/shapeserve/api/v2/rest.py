"""Inference over REST: JSON, and after it the tensors that travel as binary blocks."""

import math
import zlib
from typing import Any

import numpy as np

from shapeserve.api.core.envelopes import read_envelope, read_query
from shapeserve.api.core.replies import MAX_WHOLE_BYTES, LongBody, Reply, json_reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SEQUENCE_KEYS, sequence_in_query
from shapeserve.api.v2.envelopes import InferRequest
from shapeserve.api.v2.infer import InferCall, Tensor
from shapeserve.errors import InvalidRequest, wrong_shape
from shapeserve.serving.servable import Servable
from shapeserve.tensors.convert import cast
from shapeserve.tensors.dtypes import STRING, Array
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec, Value
from shapeserve.wire import Body
from shapeserve.wire.binary import HEADER_LENGTH, decode_block, view_block
from shapeserve.wire.json_blocks import plain
from shapeserve.wire.json_reply import dumps, encode_data
from shapeserve.wire.json_tensors import decode_value, named_tensors
from shapeserve.wire.json_text import parse_json

_NO_BLOCKS = memoryview(b"")
_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
# Less gains nothing, and tritonclient refuses to expand more.
_COMPRESSED_BYTES = range(1 << 10, 32 << 20)


class RestCall(InferCall):
    """Run a model by the Open Inference Protocol, with tensors in JSON or binary."""

    _id: str | None = None
    _inputs: Any = None
    _is_raw = _all_binary = False
    _blocks = _NO_BLOCKS
    _used = 0  # of the blocks' bytes

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        if query := request.target.query:  # for a raw body; the parameters win
            self.sequence = sequence_in_query(read_query(query, SEQUENCE_KEYS))
        if HEADER_LENGTH in request.headers:
            length = _json_length(request.headers[HEADER_LENGTH], len(body))
            self._blocks = memoryview(body)[length:]
            if not length:
                self._is_raw = self._all_binary = True
                return
            body = body[:length]
        document = parse_json(body, self._limits)
        if type(document) is dict and len(document) == 1 and "inputs" in document:
            self._inputs = document["inputs"]
            return
        envelope = read_envelope(InferRequest, document)
        self._read_options(envelope)
        self._id, self._inputs = envelope.id, envelope.inputs
        self._all_binary = (
            envelope.parameters is not None and envelope.parameters.binary_data_output
        )

    def decode(self, servable: Servable) -> Tensors:
        try:
            return self._decode(self._inputs, servable.signature)
        finally:  # the parsed body is larger than its arrays, and a call may outlive its request
            self._inputs, self._blocks = None, _NO_BLOCKS

    def _decode(self, inputs: Any, signature: Signature) -> Tensors:
        if self._is_raw:
            spec = signature.only_input()
            return {spec.name: decode_raw(self._blocks, spec)}
        if type(inputs) is not list and type(inputs := plain(inputs)) is not list:
            raise InvalidRequest("'inputs' is a list of tensors, each with a name, shape and data")
        feeds = {}
        for name, tensor in named_tensors(inputs).items():
            if tensor.get("parameters") is None:
                feeds[name] = decode_value(tensor, signature.input(name), self._limits)
            else:
                feeds[name] = self._decode_with_parameters(tensor, signature.input(name))
        if self._used != len(self._blocks):
            raise InvalidRequest(
                f"the inputs declare {self._used} bytes of binary data, "
                f"but {len(self._blocks)} follow"
            )
        return feeds

    def _decode_with_parameters(self, tensor: Tensor, spec: TensorSpec) -> Value:
        name, parameters = spec.name, tensor["parameters"]
        if type(parameters) is not dict:
            raise InvalidRequest(f"input {name!r}: 'parameters' must be an object", tensor=name)
        size, data = parameters.get("binary_data_size"), tensor.get("data")
        if size is None or len(parameters) > 1:
            block = self._shared_block(name, parameters, size is not None or data is not None)
            if block is not None:
                return self._decode_binary(tensor, spec, block)
        if size is None:
            return decode_value(tensor, spec, self._limits)
        if type(size) is not int or size < 0 or plain(data):
            message = f"input {name!r}: 'binary_data_size' is a number of bytes, in place of 'data'"
            raise InvalidRequest(message, tensor=name)
        self._used += size
        return self._decode_binary(tensor, spec, self._blocks[self._used - size : self._used])

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        outputs, blocks = [], []
        for tensor, array in self._tensors(servable, results):
            outputs.append(tensor)
            if array is None:
                continue
            wish = self._wishes.get(tensor["name"])
            if self._all_binary if wish is None or wish.binary_data is None else wish.binary_data:
                blocks.append(view_block(array))
                tensor["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                tensor["data"] = encode_data(array.ravel())
        document = {
            "model_name": servable.id,
            "model_version": servable.version,
            "outputs": outputs,
        }
        if self._id is not None:
            document["id"] = self._id
        reply = _with_blocks(dumps(document), blocks) if blocks else json_reply(document)
        encoding = self._request.headers.get(b"accept-encoding")
        return _compressed(reply, encoding) if encoding in _WINDOW_BITS else reply


def _with_blocks(text: bytes, blocks: list[bytes | memoryview]) -> Reply:
    headers = (b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(text))
    if sum(map(len, blocks)) > MAX_WHOLE_BYTES:
        return Reply(LongBody.of(text, *blocks), headers)
    return Reply(b"".join([text, *blocks]), headers)


def _compressed(reply: Reply, encoding: bytes) -> Reply:
    """For a client that names one encoding. Libraries list several unasked, and would only wait."""
    if not (isinstance(reply.body, bytes) and len(reply.body) in _COMPRESSED_BYTES):
        return reply
    body = zlib.compress(reply.body, zlib.Z_BEST_SPEED, _WINDOW_BITS[encoding])
    return Reply(body, (*reply.headers, (b"content-encoding", encoding)))


def _json_length(header: bytes, body_length: int) -> int:
    if not (header.isdigit() and len(header) < 20 and int(header) <= body_length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length must be a number from 0 to {body_length}, "
            "the length of the body"
        )
    return int(header)


def decode_raw(block: memoryview, spec: TensorSpec) -> Array:
    """A body with no JSON is the only input: one row, with at most one other free dim."""
    sizes = list(spec.shape.sizes if spec.shape.sizes is not None else [-1])
    if spec.kind == "tensor" and spec.dtype is STRING:
        return cast(np.full([1] * len(sizes), bytes(block), object), STRING, spec.name)
    if sizes.count(-1) > 1 and sizes[0] == -1:
        sizes[0] = 1
    if sizes.count(-1) > 1 or spec.kind != "tensor":
        raise InvalidRequest(f"a raw body cannot say which shape {spec.name!r} has; add the JSON")
    known = math.prod(size for size in sizes if size >= 0) * spec.dtype.numpy.itemsize
    if -1 in sizes and known and len(block) % known:
        problem = f"{spec.dtype} {spec.shape} takes a multiple of {known} bytes, got {len(block)}"
        raise wrong_shape(spec.name, problem, known, len(block))
    shape = tuple(size if size >= 0 else len(block) // (known or 1) for size in sizes)
    return decode_block(block, shape, spec.dtype, spec.name)
