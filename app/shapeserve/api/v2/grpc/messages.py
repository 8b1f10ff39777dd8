"""Parse a client's protobuf message. The parser holds the GIL, so it gets no long stretch of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from shapeserve.api.v2.grpc.schema import INFERENCE
from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.protos import Message
from shapeserve.wire import Body

_Request, _Contents = INFERENCE["ModelInferRequest"], INFERENCE["InferTensorContents"]

_PIECE_BYTES = 256 << 10
# Two bytes make an empty message, which takes dozens in memory. Count them in all but small bodies.
_MAX_FIELDS = 1 << 16
_MAX_OTHER_BYTES = 4 << 20  # beside tensors and files
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# Tags: a field's number, and how it is encoded.
_INPUT, _CONTENTS, _RAW_INPUT, _FP32, _FP64, _STRING = (
    number << 3 | _LENGTH_DELIMITED for number in (5, 5, 7, 6, 7, 8)
)


class InferMessage(NamedTuple):
    """A `ModelInferRequest`, with the tensors' data apart."""

    envelope: Message
    raw: list[memoryview]
    contents: Iterator[Iterator[Message]]  # for each input, its typed contents in pieces


def parse(kind: Message, body: Body, *, may_hold_files: bool = False) -> Message:
    with _parsing(kind):
        if len(body) > _PIECE_BYTES:
            _check_size(0 if may_hold_files else len(body))
            _check_count(memoryview(body), kind)
        return kind.FromString(body)


def parse_inference(body: Body) -> InferMessage:
    if len(body) <= _PIECE_BYTES:
        whole = parse(_Request, body)
        typed = (
            iter([each.contents] if each.HasField("contents") else ()) for each in whole.inputs
        )
        return InferMessage(whole, [memoryview(raw) for raw in whole.raw_input_contents], typed)
    with _parsing(_Request):
        _check_count(memoryview(body), _Request)
        raw, others, contents = [], [], []
        for tag, field, value in _fields(memoryview(body)):
            if tag == _RAW_INPUT:
                raw.append(value)
            elif tag == _INPUT:
                inner = list(_fields(value))
                contents.append([data for tag, _, data in inner if tag == _CONTENTS])
                kept = [field for tag, field, _ in inner if tag != _CONTENTS]
                others += [memoryview(field_head(_INPUT, sum(map(len, kept)))), *kept]
            else:
                others.append(field)
        _check_size(sum(map(len, others)))
        return InferMessage(_Request.FromString(b"".join(others)), raw, map(_parse_typed, contents))


def field_head(tag: int, size: int) -> bytes:
    """What comes before a field's bytes. The tag is below 128."""
    head = bytearray([tag])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


@contextmanager
def _parsing(kind: Message) -> Iterator[None]:
    try:
        yield
    except (DecodeError, LookupError):
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def _check_size(size: int) -> None:
    if size > _MAX_OTHER_BYTES:
        message = f"the message has over {_MAX_OTHER_BYTES} bytes, apart from its tensors' data"
        raise TooLarge(message, limit=_MAX_OTHER_BYTES)


def _check_count(data: memoryview, kind: Message) -> None:
    if next(islice(_tags(data, kind.DESCRIPTOR), _MAX_FIELDS, None), None) is not None:
        message = f"the message has over {_MAX_FIELDS} fields, apart from its tensors' data"
        raise TooLarge(message, limit=_MAX_FIELDS)


def _tags(data: memoryview, descriptor: Any) -> Iterator[int]:
    """Of each field, at any depth."""
    for tag, _, value in _fields(data):
        yield tag
        field = descriptor.fields_by_number.get(tag >> 3 & 0xFFFF)
        if value and field and field.message_type and field.name != "contents":
            yield from _tags(value, field.message_type)


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each one's tag, all its bytes, and its value if that has a length."""
    at = 0
    while at < len(data):
        tag, start, end = _field(data, at)
        yield tag, data[at:end], data[start:end]
        at = end


def _field(data: memoryview, at: int) -> tuple[int, int, int]:
    """The tag, where a value with a length starts, and where the field ends."""
    tag, at = _varint(data, at)
    if tag & 7 == _LENGTH_DELIMITED:
        size, start = _varint(data, at)
        end = start + size
    else:
        start = end = _varint(data, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]
    if end > len(data):
        raise DecodeError
    return tag, start, end


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for position, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, at + position + 1
    raise DecodeError


def _parse_typed(contents: list[memoryview]) -> Iterator[Message]:
    with _parsing(_Request):
        for data in contents:
            yield from map(_Contents.FromString, _cut_between_fields(data))


def _cut_between_fields(data: memoryview) -> Iterator[bytes]:
    begin = at = 0
    while at < len(data):
        if data[at] == _STRING and (size := data[at + 1]) < 0x80:  # there may be millions
            at += 2 + size
        else:
            tag, start, end = _field(data, at)
            if end - start > _PIECE_BYTES and tag < _STRING:
                yield bytes(data[begin:at])
                yield from _cut_numbers(tag, data[start:end])
                begin = end
            at = end
        if at - begin >= _PIECE_BYTES:
            yield bytes(data[begin:at])
            begin = at
    yield bytes(data[begin:])


def _cut_numbers(tag: int, packed: memoryview) -> Iterator[bytes]:
    while packed:
        size = min(len(packed), _PIECE_BYTES)
        if tag not in (_FP32, _FP64):
            size = _varint(packed, size - 1)[1]
        yield field_head(tag, size) + packed[:size]
        packed = packed[size:]


def parameter_values(parameters: Mapping[str, Message]) -> dict[str, Any]:
    return {
        key: getattr(parameter, choice)
        for key, parameter in parameters.items()
        if (choice := parameter.WhichOneof("choice"))
    }
