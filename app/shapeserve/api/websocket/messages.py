"""Read one message of a stream: a predict body, or the raw samples of one input."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shapeserve.api.core.handler import Call, Reader
from shapeserve.api.core.replies import Reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.native.predict import NativeCall, npz_reply, outputs_reply
from shapeserve.api.v2.rest import decode_raw
from shapeserve.api.websocket.handshake import INPUT_PREFIX
from shapeserve.errors import InvalidRequest, quote
from shapeserve.serving.servable import Servable
from shapeserve.tensors.dtypes import Array, parse_dtype
from shapeserve.tensors.signature import Signature, Tensors, TensorSpec
from shapeserve.wire import Body
from shapeserve.wire.json_tensors import decode_value
from shapeserve.wire.json_text import parse_generally
from shapeserve.wire.limits import Limits
from shapeserve.wire.numpy_files import NUMPY_MAGIC, is_plain
from shapeserve.wire.templates import RequestTemplate

_PCM16 = parse_dtype("int16")
_PCM16_SCALE = 1 / 32768


class StreamOptions:
    """What holds for every message of one connection."""

    def __init__(self, query: dict[str, list[str]], signature: Signature, limits: Limits) -> None:
        self.outputs = [*signature.select_outputs(query.get("outputs"))]
        self.constants: Tensors = {}
        for key, [text, *_] in query.items():
            if key.startswith(INPUT_PREFIX):
                spec = signature.input(key.removeprefix(INPUT_PREFIX))
                value = text if spec.dtype.kind == "string" else _parsed(key, text, limits)
                self.constants[spec.name] = array = decode_value(value, spec, limits)
                spec.check(array)
        # So that a message need not name the one input that is left.
        specs = (
            replace(s, optional=True) if s.name in self.constants else s
            for s in signature.inputs.values()
        )
        self.signature = Signature(specs, ()) if self.constants else signature
        [encoding] = query.get("encoding", [None])
        if encoding not in (None, "pcm16"):
            raise InvalidRequest(f"the only encoding is pcm16, got {quote(encoding)}")
        self.is_pcm16 = encoding is not None
        self._is_always_raw = self.is_pcm16 or "raw" in query
        self._raw = signature.input(query["raw"][0]) if "raw" in query else None
        if self.is_pcm16 and self.raw_input().dtype.kind != "float":
            raise InvalidRequest(
                f"pcm16 gives floats from -1 to 1, and the input is {self.raw_input()}"
            )

    def is_raw(self, binary: Body) -> bool:
        return self._is_always_raw or not binary.startswith(NUMPY_MAGIC)

    def raw_feeds(self, samples: Array) -> Tensors:
        spec = self.raw_input()
        if self.is_pcm16:
            samples = (samples * np.float32(_PCM16_SCALE)).astype(spec.dtype.numpy, copy=False)
        return {**self.constants, spec.name: samples}

    def raw_input(self) -> TensorSpec:
        if self._raw is None:
            left = [s for s in self.signature.main_inputs if s.name not in self.constants]
            if len(left) != 1:
                raise InvalidRequest(
                    "raw samples are one input, and the model takes several",
                    hint="give each of the others in the query, as in ?input.sr=16000",
                )
            self._raw = left[0]
        return self._raw


def _parsed(key: str, text: str, limits: Limits) -> Any:
    try:
        return parse_generally(text.encode(), limits)
    except InvalidRequest:
        raise InvalidRequest(
            f"the query's {quote(key)} is a number or a JSON list, got {quote(text)}"
        ) from None


class Message(RequestContext):
    """What a call needs of a message's request."""

    options: StreamOptions
    is_text: bool


class BodyCall(NativeCall):
    """A NumPy message is answered with an .npz, if that holds every output as it is."""

    sniffs_gzip = False

    @classmethod
    def for_body(cls, request: RequestContext, body: Body) -> type[Call]:
        assert isinstance(request, Message)
        return RawCall if not request.is_text and request.options.is_raw(body) else cls

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        assert isinstance(request, Message)
        self._options, self._is_binary = request.options, not request.is_text
        self.outputs = self.outputs or request.options.outputs

    def decode(self, servable: Servable) -> Tensors:
        feeds = super().decode(servable)
        assert isinstance(feeds, dict)
        return self._options.constants | feeds

    def _signature(self, servable: Servable) -> Signature:
        return self._options.signature

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        if self._is_binary and all(map(is_plain, results.values())):
            return npz_reply(results)
        return super().encode(servable, results)

    def reader(self, body: bytes, feeds: Tensors) -> Reader | None:
        if self._is_binary or self.sequence is not None or not self.is_repeatable:
            return None
        template = RequestTemplate.learn(body, self._options.signature, feeds)
        return template and _JsonReader(template, self._options.constants)


class _JsonReader(NamedTuple):
    template: RequestTemplate
    constants: Tensors

    def read(self, body: Body) -> Tensors | None:
        feeds = self.template.read(body)
        return feeds and self.constants | feeds


class _RawReader(NamedTuple):
    options: StreamOptions
    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, body: Body) -> Tensors | None:
        if len(body) != self.size or not self.options.is_raw(body):
            return None
        return self.options.raw_feeds(np.ndarray(self.shape, self.dtype, body))


class RawCall(Call):
    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        assert isinstance(request, Message)
        self._body, self._options, self.outputs = body, request.options, request.options.outputs

    def decode(self, servable: Servable) -> Tensors:
        body, self._body = self._body, b""
        spec = self._options.raw_input()
        sent = replace(spec, dtype=_PCM16) if self._options.is_pcm16 else spec
        return self._options.raw_feeds(decode_raw(memoryview(body), sent))

    def reader(self, body: bytes, feeds: Tensors) -> Reader | None:
        array = feeds[self._options.raw_input().name]
        dtype = _PCM16.numpy if self._options.is_pcm16 else array.dtype
        is_number = dtype.kind in "iuf" and array.size * dtype.itemsize == len(body)
        return _RawReader(self._options, len(body), array.shape, dtype) if is_number else None

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        return outputs_reply(servable, results)
