"""Parse JSON with the fast parser, into lists, dicts and `Block`s.

Anything unusual falls back to the standard library's parser, which also reports syntax errors.
"""

import json
import math
import re
from functools import partial
from typing import Any

import numpy as np

from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.tensors.convert import MAX_RANK
from shapeserve.text import decode
from shapeserve.wire import Body
from shapeserve.wire.json_blocks import Block, unique_keys
from shapeserve.wire.json_pieces import PIECE_BYTES, parse_in_pieces
from shapeserve.wire.limits import Limits
from shapeserve.wire.parsers import parser

_MAX_KEYS = 256  # simdjson finds a key by scanning
_SATURATED_LENGTH = 0xFFFFFF  # simdjson counts no further
_LONG_BYTES = 16 << 10
_BYTES_A_SEARCH = 4096
# What each parser reads in some tens of milliseconds.
_MAX_FAST_BYTES, _MAX_GENERAL_BYTES = 8 << 20, 4 * PIECE_BYTES
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_JSON_START = re.compile(rb"\s{0,99}[{\[]")
_IN_NUMBERS, _SAMPLE_STEP, _OTHER_COST = b"0123456789.,+-eE \n", 251, 32


def parsing_cost(body: Body) -> int:
    """The bytes of plain numbers that take as long. Strings, words and brackets are far slower."""
    if len(body) <= PIECE_BYTES or not _JSON_START.match(body):
        return len(body)
    others = len(body[:_MAX_FAST_BYTES:_SAMPLE_STEP].translate(None, _IN_NUMBERS))
    return len(body) + others * _SAMPLE_STEP * _OTHER_COST


def parse_json(sent: Body, limits: Limits) -> Any:
    body = sent if sent.startswith(b'{"') else _as_utf8(sent)  # no other encoding starts so
    containers = _count_containers(body, limits)
    if len(body) <= _MAX_FAST_BYTES and (document := _parse_fast(body, containers, limits)):
        return document[0]
    if len(body) > _MAX_GENERAL_BYTES:
        return parse_in_pieces(body, limits, partial(_parse_piece, limits))
    return parse_generally(sent, limits)


def _parse_piece(limits: Limits, piece: Body) -> Any:
    document = _parse_fast(piece, _count_containers(piece, limits), limits)
    return document[0] if document else _parse_text(_decode(piece), piece)


def _parse_fast(body: Body, containers: int, limits: Limits) -> tuple[Any] | None:
    try:
        reader = _FastReader()
        document = reader.read(parser.parse(body), limits.max_json_depth)
        # The fast parser would flatten a stray list among numbers; the bracket count detects that.
        if reader.containers == containers:
            return (document,)
    except (ValueError, RuntimeError, KeyError, TypeError):
        pass
    return None


def _as_utf8(body: Body) -> Body:
    """A large body that is in UTF-8 already is not copied."""
    return body if json.detect_encoding(body) == "utf-8" else _decode(body).encode()


def _count_containers(body: Body, limits: Limits) -> int:
    if len(body) < _LONG_BYTES:
        count = body.count(b"[") + body.count(b"{")
    else:
        count = _count_in_long(body, b"[") + _count_in_long(body, b"{")
    if count > limits.max_json_lists:
        raise TooLarge(
            f"the body has over {limits.max_json_lists} lists and objects (--max-json-lists)",
            hint="send flat data with a shape",
            limit=limits.max_json_lists,
        )
    return count


def _count_in_long(body: Body, mark: bytes) -> int:
    """A faster `bytes.count`: use `find` while matches are sparse, and numpy for the rest."""
    start = 0
    for count in range(len(body) // _BYTES_A_SEARCH):
        if not (start := body.find(mark, start) + 1):
            return count
    codes, step = np.frombuffer(body, np.uint8), 1 << 17  # pieces stay in the cache
    pieces = (codes[at : at + step] for at in range(start, len(codes), step))
    return count + 1 + sum(int(np.count_nonzero(piece == mark[0])) for piece in pieces)


class _FastReader:
    """Raises ValueError or TypeError to fall back to the general parser."""

    containers = 0

    def read(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind is not parser.Object and kind is not parser.List:
            return node
        if depth < 1:
            raise ValueError("too deep")
        if kind is parser.Object:
            self.containers += 1
            keys = list(node)
            if len(keys) > _MAX_KEYS or len(set(keys)) < len(keys) or "\0" in "".join(keys):
                raise ValueError("unusual keys")
            return {key: self.read(node[key], depth - 1) for key in keys}
        shape, leaf = _shape_of_first(node)
        if type(leaf) is parser.Object or (len(shape) == 1 and type(leaf) is str):
            self.containers += 1
            if type(leaf) is str and set(map(type, items := list(iter(node)))) == {str}:
                return items
            return [self.read(item, depth - 1) for item in node]
        if len(shape) > depth:
            raise ValueError("too deep")
        self.containers += _count_regular(node, shape)
        return Block(node, shape)


def _shape_of_first(node: Any) -> tuple[tuple[int, ...], Any]:
    shape = []
    while type(node) is parser.List:
        length = len(node)
        shape.append(sum(1 for _ in node) if length == _SATURATED_LENGTH else length)
        if len(shape) > MAX_RANK:
            raise ValueError("too many axes")
        node = node[0] if length else None
    return tuple(shape), node


def _count_regular(array: Any, shape: tuple[int, ...]) -> int:
    """The number of lists in `array`, whose own length is already known to be right."""
    if len(shape) == 1:
        return 1
    if set(map(parser.List.__len__, array)) != {shape[1]}:
        raise ValueError("ragged")
    if len(shape) == 2:
        return 1 + shape[0]
    return 1 + sum(_count_regular(inner, shape[1:]) for inner in array)


def parse_generally(sent: Body, limits: Limits) -> Any:
    """The reference for `parse_json`: plain lists, any spelling of NaN, and exact integers."""
    body = _as_utf8(sent)
    _count_containers(body, limits)
    text = _decode(sent)
    if not text.strip():
        raise InvalidRequest("the body is empty; send JSON")
    limits.check_depth(_depth(body))
    return _parse_text(text, body)


def _parse_text(text: str, body: Body) -> Any:
    digits = body.translate(_AS_ZEROS, b"+")
    read_float = _finite_float if b"e000" in digits or b"0" * 200 in digits else None
    try:
        return json.loads(text, object_pairs_hook=unique_keys, parse_float=read_float)
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"the body is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}",
            hint=_syntax_hint(text, error.pos),
        ) from error
    except ValueError as error:
        raise InvalidRequest("the body holds an integer of thousands of digits") from error


def _decode(body: Body) -> str:
    return decode(body, "the JSON body", InvalidRequest)


def _depth(body: Body) -> int:
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.int8)
    level = deepest = 0
    for start in range(0, len(brackets), 1 << 20):
        # Of the four brackets, only the opening ones have bit 1 set.
        levels = level + np.cumsum((brackets[start : start + (1 << 20)] & 2) - 1)
        level, deepest = int(levels[-1]), max(deepest, int(levels.max()))
    return deepest


def _syntax_hint(text: str, position: int) -> str | None:
    if text.startswith("@"):
        return "the file's name was sent in place of its content"
    if text.startswith("--") and "Content-Disposition" in text[:200]:
        return "send the file as the body (curl --data-binary), not as a form"
    if text[position : position + 1] == "'":
        return "JSON needs double quotes"
    return None


class _Overflow:
    """A literal such as 1e999. No dtype takes it, where `float` would make it infinity."""

    def __init__(self, literal: str) -> None:
        self._literal = literal

    def __repr__(self) -> str:
        return self._literal


def _finite_float(literal: str) -> float | _Overflow:
    number = float(literal)
    return number if math.isfinite(number) else _Overflow(literal)
