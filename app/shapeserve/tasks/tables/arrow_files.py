"""Read Parquet and Arrow files in batches, and only the columns that are needed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.tables.arrow import ArrowTable, is_list
from shapeserve.tasks.tables.arrow_sizes import SizeLimit
from shapeserve.tasks.tables.feeds import PIECE_ROWS
from shapeserve.tasks.tables.formats import ARROW_FILE_MAGIC, Format
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.names import find_columns
from shapeserve.tasks.tables.table import Table
from shapeserve.wire import Body

_BATCH_BYTES = 8 << 20
_BUFFER_BYTES = 256 << 10


class ParquetReader:
    """`source` is a path or a buffer. `kept` names columns to read besides the model's."""

    def __init__(
        self, source: Any, layout: Layout, kept: Sequence[str] = (), limit: SizeLimit | None = None
    ) -> None:
        with _reading("Parquet"):
            self._file = _open_parquet(source)
            schema, metadata = self._file.schema_arrow, self._file.metadata
            self._heading, self.rows, self._limit = _Heading(schema), metadata.num_rows, limit
            self._read = {schema.names[at] for at in self._heading.needed(layout, kept)}
            chunks = [*self._chunks(metadata)]
            size = sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks)
            self._batch_rows = max(1, min(PIECE_ROWS, _BATCH_BYTES * self.rows // max(size, 1)))
            if limit is not None:
                limit.check(size)
                # Or a long text that many rows repeat would be copied before it could be counted.
                encoded = {c.path_in_schema for c in chunks if _is_dictionary(c)}
                encoded -= {c.path_in_schema for c in chunks if "DELTA" in str(c.encodings)}
                self._file = _open_parquet(source, metadata=metadata, read_dictionary=[*encoded])

    def __iter__(self) -> Iterator[Table]:
        start, read = 0, [name for name in dict.fromkeys(self._heading.names) if name in self._read]
        with _reading("Parquet"):
            # One call for the whole file would keep every row group that it has read.
            for group in range(self._file.num_row_groups):
                for batch in self._file.iter_batches(self._batch_rows, [group], read, False):
                    yield _checked(batch, start, self._heading, self._limit)
                    start += batch.num_rows

    def _chunks(self, metadata: Any) -> Iterator[Any]:
        """A nested column's path is its name, and more after a point."""
        paths = (metadata.schema.column(at).path for at in range(metadata.num_columns))
        leaves = [at for at, path in enumerate(paths) if not self._read.isdisjoint(_starts(path))]
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            yield from map(group.column, leaves)


def read_arrow(
    buffer: Any, layout: Layout, kept: Sequence[str] = (), limit: SizeLimit | None = None
) -> Iterator[Table]:
    """Arrow's stream format, or its file format, which is also called Feather."""
    with _reading("Arrow"):
        is_file = buffer[: len(ARROW_FILE_MAGIC)].to_pybytes() == ARROW_FILE_MAGIC
        if limit is not None:
            limit.check_messages(buffer, is_file=is_file)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(buffer, options=options)
        heading, start = _Heading(reader.schema), 0
        needed = heading.needed(layout, kept)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield _checked(batch.select(needed), start, heading, limit)
            start += batch.num_rows


def read_body(body: Body, format: Format, layout: Layout, most_bytes: int) -> Iterable[Table]:
    """A request's file, which may expand to `most_bytes`."""
    read = ParquetReader if format == "parquet" else read_arrow
    return read(pa.py_buffer(body), layout, limit=SizeLimit(most_bytes))


def _open_parquet(source: Any, **options: Any) -> Any:
    return pq.ParquetFile(source, pre_buffer=False, buffer_size=_BUFFER_BYTES, **options)


def _starts(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _is_dictionary(chunk: Any) -> bool:
    return bool(chunk.physical_type == "BYTE_ARRAY" and "DICTIONARY" in str(chunk.encodings))


class _Heading(ArrowTable):
    """A table's names and types, without its rows."""

    def __init__(self, schema: Any) -> None:
        super().__init__(pa.Table.from_batches([], schema))
        self._schema = schema

    def holds_lists(self, index: int) -> bool:
        return is_list(self._schema.field(index).type)

    def needed(self, layout: Layout, kept: Sequence[str]) -> list[int]:
        indices = {at for source in layout.sources(self) for at in source.indices}
        indices.update(find_columns(kept, self.names).values())
        for field in map(self._schema.field, indices):
            stored = (field.metadata or {}).get(b"ARROW:extension:name")
            if stored == b"pandas.period" or "pandas.period" in str(field.type):
                raise InvalidRequest(
                    f"column {quote(field.name)} holds periods, which only pandas can read",
                    hint="save it with astype(str)",
                    column=field.name,
                )
        return sorted(indices)


def _checked(batch: Any, start: int, heading: Table, limit: SizeLimit | None) -> Table:
    batch.validate(full=True)
    if limit is not None:
        limit.add(batch)
    return ArrowTable(batch, start, heading)


@contextmanager
def _reading(format: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        why = str(error).replace("'<Buffer>'", "").strip()[:200]
        raise InvalidRequest(f"the table cannot be read as {format}: {why}") from error
