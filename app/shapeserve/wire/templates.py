"""JSON that differs from an earlier text only in its tensors' numbers, read and written quickly.

A template is learnt from one text that the general code handled, and declines whatever it is
not sure of. It holds no tensor's values.
"""

import contextvars
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
import simdjson

from shapeserve.errors import ShapeserveError
from shapeserve.tensors.convert import cast
from shapeserve.tensors.dtypes import FLOAT32, DType
from shapeserve.tensors.signature import Feeds, Signature
from shapeserve.wire.json_tensors import by_name, declared_dtype

NOT_PUNCTUATION = b"0123456789+-.eE \t\r\n"

_NUMBER_LIST = re.compile(rb"\s*:\s*(\[[\s\d+\-.eE,\[\]]*\])[\s,{}\]]*")
_DATA = b'"data":['
_N = ord("n")  # of "null", which is what orjson writes for NaN and the infinities
_NUMBERS = {"d": np.dtype(np.float64), "i": np.dtype(np.int64)}
_QUOTE = b'"'
_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_DECLINED = (ValueError, TypeError, RuntimeError, AttributeError, ArithmeticError, ShapeserveError)


class _Slot(NamedTuple):
    """Where an input's list stands: in which piece between quotes, and what is around it."""

    piece: int
    start: int
    end: int
    name: str
    dtype: DType
    shape: tuple[int, ...]
    code: Literal["d", "i"]


class RequestTemplate:
    """For bodies with the same punctuation, which the caller compares, and one thread."""

    _parser = simdjson.Parser()
    _refusing_overflow = contextvars.Context()  # entering it is quicker than `np.errstate`
    _refusing_overflow.run(np.seterr, over="raise")

    def __init__(self, pieces: list[bytes], slots: list[_Slot]) -> None:
        self._slots = slots
        for piece, start, end, *_ in slots:
            pieces[piece] = pieces[piece][:start] + pieces[piece][end:]
        self._pieces = pieces

    @classmethod
    def learn(cls, body: bytes, signature: Signature, feeds: Feeds) -> "RequestTemplate | None":
        """`body` was decoded to `feeds`."""
        if not body.startswith(b"{") or b"\\" in body or b"\0" in body:
            return None
        pieces, document = body.split(_QUOTE), json.loads(body)
        places = [
            (at, found)
            for at in range(2, len(pieces), 2)
            if (found := _NUMBER_LIST.fullmatch(pieces[at]))
        ]
        lists = list(_number_lists(document))
        if len(lists) != len(places):
            return None
        place_of = {id(numbers): place for numbers, place in zip(lists, places, strict=True)}
        slots = []
        for name, value in by_name(document["inputs"], signature).items():
            port = signature.inputs[name]
            if port.kind != "tensor" or port.dtype.kind not in ("float", "int"):
                return None
            if type(value) is dict:
                value = value.get("data") if declared_dtype(value, port) is port.dtype else None
            if id(value) not in place_of or not feeds[name].size:
                return None
            at, found = place_of[id(value)]
            start, end = found.start(1), found.end(1) - len(pieces[at])
            code: Literal["d", "i"] = "d" if port.dtype.kind == "float" else "i"
            slots.append(_Slot(at, start, end, name, port.dtype, feeds[name].shape, code))
        return cls(pieces, slots) if slots and all(slot.end for slot in slots) else None

    def read(self, body: bytes) -> Feeds | None:
        pieces, feeds = body.split(_QUOTE), {}
        try:
            for piece, start, end, name, dtype, shape, code in self._slots:
                text = pieces[piece]
                pieces[piece] = text[:start] + text[end:]
                numbers = self._parser.parse(text[start:end]).as_buffer(of_type=code)  # type: ignore[union-attr]
                array = np.ndarray(shape, _NUMBERS[code], numbers)  # refuses too few
                if dtype is FLOAT32:
                    feeds[name] = self._refusing_overflow.run(array.astype, dtype.numpy)
                else:
                    feeds[name] = cast(array, dtype, name)
        except _DECLINED:
            return None
        return feeds if pieces == self._pieces else None


def _number_lists(node: Any) -> Iterator[list[Any]]:
    """The members of objects that are lists of nothing but numbers, in the text's order."""
    for item in node.values() if type(node) is dict else node:
        if type(node) is dict and type(item) is list and _only_numbers(item):
            yield item
        elif type(item) in (dict, list):
            yield from _number_lists(item)


def _only_numbers(item: Any) -> bool:
    return all(map(_only_numbers, item)) if type(item) is list else type(item) in (int, float)


class ReplyTemplate:
    def __init__(self, text: bytes, slots: list[tuple[str, tuple[int, ...], bool]]) -> None:
        self._text, self._slots = text, slots

    @classmethod
    def learn(cls, body: bytes, results: Feeds) -> "ReplyTemplate | None":
        """`body` has each result, nested or flat, under a key `data`."""
        first, *rest = body.split(_DATA)
        if len(rest) != len(results):
            return None
        between, slots = [first], []
        for (name, array), piece in zip(results.items(), rest, strict=True):
            if not (isinstance(array, np.ndarray) and array.size and array.ndim):
                return None
            flat = not piece.startswith(b"[")
            try:
                text = orjson.dumps(array.ravel() if flat else array, None, _NUMPY)
            except orjson.JSONEncodeError:
                return None
            if not piece.startswith(text[1:]):
                return None
            between.append(piece[len(text) - 1 :])
            slots.append((name, array.shape, flat))
        return cls(b'"data":%b'.join(text.replace(b"%", b"%%") for text in between), slots)

    def write(self, results: Feeds) -> bytes | None:
        texts = []
        for name, shape, flat in self._slots:
            array = results[name]
            try:
                if array.shape != shape:
                    return None
                text = orjson.dumps(array.ravel() if flat else array, None, _NUMPY)
            except (AttributeError, orjson.JSONEncodeError):  # absent, or not contiguous
                return None
            if _N in text:
                return None
            texts.append(text)
        return self._text % tuple(texts)
