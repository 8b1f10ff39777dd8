"""Write rows as CSV, JSON Lines or Parquet. Any thread may `encode`, and one must `write`."""

from collections.abc import Collection, Mapping
from typing import IO, Any, Protocol, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.tables.arrow import decoded, is_number, is_text
from shapeserve.tasks.tables.arrow_writing import arrow_columns
from shapeserve.tasks.tables.csv.writing import csv_header, csv_rows
from shapeserve.tasks.tables.record_writing import record_texts
from shapeserve.tasks.tables.results import Results, uneven
from shapeserve.wire.json_reply import dumps

Kept: TypeAlias = Mapping[str, Any]  # a list or an Arrow array for each column

_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 1 << 18, 32 << 20


class Writer(Protocol):
    def encode(self, kept: Kept, results: Results) -> Any: ...

    def write(self, encoded: Any) -> None: ...

    def finish(self) -> None:
        """After the last rows."""

    def close(self) -> None:
        """Before the file is closed, also after a failure."""


def writer_for(suffix: str, file: IO[bytes], vectors: Collection[str] = ()) -> Writer:
    if suffix == ".parquet":
        return _ParquetWriter(file, vectors)
    if suffix == ".jsonl":
        return _JsonLinesWriter(file)
    return _CsvWriter(file, "\t" if suffix == ".tsv" else ",")


class _TextWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def finish(self) -> None:
        self._file.flush()

    def close(self) -> None:
        pass


class _JsonLinesWriter(_TextWriter):
    def encode(self, kept: Kept, results: Results) -> bytes:
        values = {name: python_values(column) for name, column in kept.items()}
        return b"\n".join([*record_texts(results, values), b""])

    def write(self, encoded: bytes) -> None:
        self._file.write(encoded)


class _CsvWriter(_TextWriter):
    def __init__(self, file: IO[bytes], delimiter: str) -> None:
        super().__init__(file)
        self._delimiter, self._names = delimiter, list[str]()

    def encode(self, kept: Kept, results: Results) -> tuple[list[str], bytes]:
        columns = {name: _printable(column) for name, column in kept.items()}
        table = pa.table(columns | arrow_columns(results))
        return table.column_names, csv_rows(table, self._delimiter)

    def write(self, encoded: tuple[list[str], bytes]) -> None:
        names, rows = encoded
        if not self._names:
            self._names = names
            self._file.write(csv_header(names, self._delimiter))
        _require_same(self._names, names)
        self._file.write(rows)


class _ParquetWriter:
    def __init__(self, file: IO[bytes], vectors: Collection[str]) -> None:
        self._file, self._vectors = file, vectors
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._names: list[str] = []
        self._rows = self._bytes = 0

    def encode(self, kept: Kept, results: Results) -> Any:
        columns = {name: _typed(name, column) for name, column in kept.items()}
        return pa.table(columns | arrow_columns(results, self._vectors))

    def write(self, encoded: Any) -> None:
        self._names = self._names or encoded.column_names
        _require_same(self._names, encoded.column_names)
        self._waiting.append(encoded)
        self._rows, self._bytes = self._rows + encoded.num_rows, self._bytes + encoded.nbytes
        if self._rows >= _ROW_GROUP_ROWS or self._bytes >= _ROW_GROUP_BYTES:
            self.finish()

    def finish(self) -> None:
        if not self._waiting:
            return
        columns = {name: self._joined(name) for name in self._names}
        group, self._waiting, self._rows, self._bytes = pa.table(columns), [], 0, 0
        self._writer = self._writer or pq.ParquetWriter(self._file, group.schema)
        self._writer.write_table(group)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _joined(self, name: str) -> Any:
        """JSON has no types, so a kept column's may differ from one table to the next."""
        parts = [table.select([name]) for table in self._waiting]
        if self._writer is not None:
            parts.append(pa.schema([self._writer.schema.field(name)]).empty_table())
        try:
            column = pa.concat_tables(parts, promote_options="permissive").column(0)
        except pa.ArrowException as error:
            raise _mixed(name) from error
        if self._writer is not None and column.type != self._writer.schema.field(name).type:
            raise _mixed(name)
        return column.cast(pa.string()) if column.type == pa.null() else column


def python_values(column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    if pa.types.is_temporal((column := decoded(column)).type):
        column = column.cast(pa.string())
    return [value.hex() if isinstance(value, bytes) else value for value in column.to_pylist()]


def _printable(column: Any) -> Any:
    if not isinstance(column, list) and (is_text(column.type) or is_number(column.type)):
        return decoded(column)
    return pa.array(map(_as_text, python_values(column)), pa.string())


def _as_text(value: object) -> str | None:
    if isinstance(value, bool | list | dict):
        return dumps(value).decode()
    return None if value is None else str(value).encode(errors="backslashreplace").decode()


def _typed(name: str, column: Any) -> Any:
    try:
        return pa.array(column) if isinstance(column, list) else column
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise _mixed(name) from error


def _mixed(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"the kept column {quote(name)} has values that fit no one type of Parquet's",
        hint="write .jsonl or .csv",
    )


def _require_same(first: list[str], names: list[str]) -> None:
    if names != first:
        raise uneven(min(set(names) ^ set(first)).rpartition(".")[0])
