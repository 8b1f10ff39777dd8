"""Quickly decode a request of one record whose keys have been seen before, and encode its reply.

As with `wire/templates.py`, it stores no value, and gives None for anything out of the ordinary,
which the general code then answers or explains.
"""

import math
import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from shapeserve.errors import ShapeserveError
from shapeserve.tasks.tables.layout import Layout, Source
from shapeserve.tasks.tables.record_writing import record_form
from shapeserve.tasks.tables.records import RecordTable
from shapeserve.tasks.tables.results import Results
from shapeserve.tensors.dtypes import DType
from shapeserve.tensors.signature import Labels, Signature, Tensors
from shapeserve.wire import Body

_PACKED = "fdbBhHiIlLqQ"  # the codes that NumPy and `struct` share
_N = ord("n")  # of "null", which is what orjson writes for NaN and the infinities
_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_DECLINED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)


class _Group(NamedTuple):
    """Inputs of one dtype and shape, which are views of one array."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    cells: Callable[[dict[str, Any]], Sequence[Any]]
    pack: Callable[..., bytes] | None  # None for text
    missing: list[Any]  # what stands for each cell if it is null
    closed: list[tuple[int, frozenset[str]]]  # the cells that must be one of some categories


class RecordTemplate:
    def __init__(
        self,
        document: dict[str, Any],
        field: str,
        opening: bytes,
        groups: list[_Group],
        reply: "RecordReply",
    ) -> None:
        [record] = document.pop(field)
        self._envelope, self._field, self._keys = document, field, tuple(record)
        self._key_count = len(document) + 1 + len(record)
        self._texts = sum(type(value) is str for value in document.values())
        self._opening, self._groups, self._reply = opening, groups, reply

    @classmethod
    def learn(cls, body: Body, layout: Layout, reply: "RecordReply") -> "RecordTemplate | None":
        """`body` is one that the general code has decoded."""
        if layout.codes:
            return None
        try:
            document = orjson.loads(body)
            field = "records" if "records" in document else "dataframe_records"
            [record] = document[field]
            opening = bytes(body[: body.index(b'"%b"' % field.encode()) + len(field)])
        except _DECLINED:
            return None
        alike: dict[tuple[DType, tuple[int, ...]], list[Source]] = {}
        for source in layout.sources(RecordTable([record], [0])):
            dtype, is_vector = source.spec.dtype, len(source.spec.shape.dims or ()) == 1
            is_packed = dtype.numpy.char in _PACKED and not dtype.narrow
            if source.holds_lists or not (is_packed or dtype.kind == "string"):
                return None
            shape = (1,) if is_vector else (1, len(source.indices))
            alike.setdefault((dtype, shape), []).append(source)
        groups = [_group(each, shape, layout, [*record]) for (_, shape), each in alike.items()]
        template = cls(document, field, opening, groups, reply)
        return None if template.read(body) is None else template

    def read(self, body: Body) -> Tensors | None:
        if not body.startswith(self._opening):
            return None
        try:
            document = orjson.loads(body)
            [record] = document.pop(self._field)
            if tuple(record) != self._keys or not self._is_same(document):
                return None
            if body.count(b":") != self._key_count and self._may_repeat_a_key(body, record):
                return None
            feeds: Tensors = {}
            for names, shape, dtype, cells, pack, missing, closed in self._groups:
                if None in (values := cells(record)):
                    values = [m if v is None else v for v, m in zip(values, missing, strict=True)]
                if pack is not None:
                    array = np.ndarray(shape, dtype, pack(*values))
                else:
                    "".join(values)  # raises unless all are text
                    if closed and any(values[at] not in known for at, known in closed):
                        return None
                    array = np.array(values, object).reshape(shape)
                if len(names) == 1:
                    feeds[names[0]] = array
                else:
                    feeds.update(zip(names, array, strict=True))
        except _DECLINED:
            return None
        return feeds

    def write(self, results: Tensors) -> bytes | None:
        return self._reply.write(results)

    def _is_same(self, envelope: dict[str, Any]) -> bool:
        """In Python, true and 1.0 equal the version 1."""
        return envelope == self._envelope and type(envelope.get("version")) not in (bool, float)

    def _may_repeat_a_key(self, body: Body, record: dict[str, Any]) -> bool:
        """orjson drops a repeated key, but that leaves a colon and two quotes too many."""
        texts = self._texts + sum(type(value) is str for value in record.values())
        return body.count(b'"') != 2 * (self._key_count + texts)


def _group(
    sources: list[Source], shape: tuple[int, ...], layout: Layout, keys: list[str]
) -> _Group:
    dtype = sources[0].spec.dtype
    own = [keys[index] for source in sources for index in source.indices]
    uses = [layout.column(s.spec, at).use for s in sources for at in range(len(s.indices))]
    missing: list[Any] = [math.nan if dtype.kind == "float" else use.marker for use in uses]
    if dtype.kind == "string":
        missing = [None if use.refuses_missing else use.marker or "" for use in uses]
    return _Group(
        [source.spec.name for source in sources],
        shape if len(sources) == 1 else (len(sources), *shape),
        dtype.numpy,
        itemgetter(*own) if len(own) > 1 else lambda record: (record[own[0]],),
        None if dtype.kind == "string" else _packer(dtype, len(own)),
        missing,
        [(at, use.categories) for at, use in enumerate(uses) if use.refuses_unknown],
    )


def _packer(dtype: DType, count: int) -> Callable[..., bytes]:
    """Only with standard sizes does `struct` refuse a float that is too large."""
    code = {"l": "q", "L": "Q"}.get(dtype.numpy.char, dtype.numpy.char)
    return struct.Struct(f"={count}{code}").pack


class RecordReply:
    """Fits only results of the shapes that it saw first."""

    def __init__(self, envelope: dict[str, Any], signature: Signature, labels: Labels) -> None:
        self._opening = orjson.dumps(envelope)[:-1].replace(b"%", b"%%")
        self._signature, self._labels = signature, labels
        self._form = b""
        # Each output, its shape, how many brackets to take off, and whether it has labels.
        self._slots: list[tuple[str, tuple[int, ...], int, bool]] = []

    def write(self, outputs: Tensors) -> bytes | None:
        texts: list[bytes] = []
        try:
            for name, shape, depth, has_labels in self._slots or self._learn(outputs):
                if (array := outputs[name]).shape != shape:
                    return None
                if array.dtype.hasobject:
                    text = orjson.dumps(array.tolist())
                elif _N in (text := orjson.dumps(array, None, _NUMPY)):
                    return None
                if has_labels:
                    texts += text[2:-2].split(b",")
                else:
                    texts.append(text[depth : len(text) - depth])
            return self._form % tuple(texts)
        except (*_DECLINED, ShapeserveError):
            return None

    def _learn(self, outputs: Tensors) -> list[tuple[str, tuple[int, ...], int, bool]]:
        results = Results.of(outputs, 1, self._signature, self._labels)
        self._form = b'%b,"records":[%b]}' % (self._opening, record_form(results, {}))
        self._slots = [
            (name, given.shape, 1 + given.ndim - results.arrays[name].ndim, name in results.labels)
            for name, given in outputs.items()
        ]
        return self._slots
