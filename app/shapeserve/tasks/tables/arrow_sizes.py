"""Limit what a request's Parquet or Arrow table takes once it is expanded."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from flatbuffers.table import Table as FlatTable

from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.tasks.tables.arrow import is_list, is_text

_CELL_BYTES = 4  # at least, since a column of nulls has no bytes at all
# Where Arrow's Message.fbs and File.fbs put the fields that lead to a batch's buffers.
_HEADER, _DICTIONARY_DATA, _BUFFERS, _COMPRESSION, _DICTIONARIES, _BATCHES = 8, 6, 8, 10, 8, 10
_BUFFER, _BLOCK = struct.Struct("<qq"), struct.Struct("<qi4xq")
_AFTER_FOOTER_BYTES = 10


class SizeLimit:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0

    def check(self, size: int) -> None:
        if size > self._most_bytes:
            raise TooLarge(
                f"the table expands to over {self._most_bytes} bytes (--max-tensor-bytes)",
                hint="send fewer rows at once",
                limit=self._most_bytes,
            )

    def add(self, batch: Any) -> None:
        self._bytes += sum(map(_expanded_bytes, batch.columns))
        self.check(self._bytes)

    def check_messages(self, buffer: Any, *, is_file: bool) -> None:
        """pyarrow allocates whatever size a compressed buffer claims, and has no limit for it."""
        size = 0
        try:
            for message in _blocks(buffer) if is_file else pa.ipc.MessageReader.open_stream(buffer):
                size += message.metadata.size + _claimed_bytes(message)
                self.check(size)
        except (struct.error, TypeError, IndexError, EOFError) as error:
            raise InvalidRequest("the table cannot be read as Arrow: it is damaged") from error


def _expanded_bytes(array: Any) -> int:
    kind, size = array.type, _CELL_BYTES * len(array)
    if is_list(kind):
        return size + _expanded_bytes(array.values)
    if pa.types.is_dictionary(kind):
        size += _expanded_bytes(array.dictionary)
        if (lengths := _lengths(array.dictionary)) is not None:
            return size + int(pc.sum(lengths.take(array.indices)).as_py() or 0)
        if array.dictionary.type.num_fields or not pa.types.is_primitive(kind.value_type):
            return size + len(array) * _expanded_bytes(array.dictionary)
    elif (lengths := _lengths(array)) is not None:
        return size + int(pc.sum(lengths).as_py() or 0)
    return size


def _lengths(array: Any) -> Any:
    if array.type == pa.string_view():  # whose rows may all point at the same bytes
        views = np.frombuffer(array.buffers()[1] or b"", np.uint32)
        return pa.array(views[4 * array.offset :: 4][: len(array)])
    return pc.binary_length(array) if is_text(array.type) else None


def _blocks(buffer: Any) -> Iterator[Any]:
    """The messages that a file's footer lists."""
    [length] = struct.unpack_from("<i", buffer, end := len(buffer) - _AFTER_FOOTER_BYTES)
    footer = _root(buffer.slice(end - length, length).to_pybytes())
    for field in _DICTIONARIES, _BATCHES:
        for start, _, _ in _structs(footer, field, _BLOCK):
            yield pa.ipc.read_message(buffer.slice(start))


def _claimed_bytes(message: Any) -> int:
    if message.type not in ("record batch", "dictionary"):
        return 0
    batch = _child(_root(message.metadata.to_pybytes()), _HEADER)
    if message.type == "dictionary":
        batch = _child(batch, _DICTIONARY_DATA)
    if not batch.Offset(_COMPRESSION):
        if message.metadata_version < pa.ipc.MetadataVersion.V5:  # which marks it another way
            raise InvalidRequest("the table is in Arrow's format from before 1.0; save it again")
        return 0
    starts = (start for start, length in _structs(batch, _BUFFERS, _BUFFER) if length)
    return sum(max(struct.unpack_from("<q", message.body, start)[0], 0) for start in starts)


def _root(data: bytes) -> Any:
    return FlatTable(data, struct.unpack_from("<I", data)[0])


def _child(table: Any, field: int) -> Any:
    return FlatTable(table.Bytes, table.Indirect(table.Pos + table.Offset(field)))


def _structs(table: Any, field: int, kind: struct.Struct) -> Iterator[tuple[int, ...]]:
    if offset := table.Offset(field):
        for at in range(table.VectorLen(offset)):
            yield kind.unpack_from(table.Bytes, table.Vector(offset) + at * kind.size)
