"""Open a file as a series of tables."""

import gzip
import os
import sys
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TypeAlias, cast

import pyarrow as pa

from shapeserve.errors import InvalidRequest
from shapeserve.tasks.tables.arrow_files import ParquetReader, read_arrow
from shapeserve.tasks.tables.csv.reading import read_csv
from shapeserve.tasks.tables.formats import Format
from shapeserve.tasks.tables.jsonl import read_jsonl
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.table import Table

# Each table, with the share of the input that has been read by its end, or 0 if that is not known.
Tables: TypeAlias = Generator[tuple[Table, float]]


def read_tables(
    path: Path, format: Format, layout: Layout, kept: Sequence[str], options: ReadOptions
) -> Tables:
    """`-` is standard input. A text file may be compressed with gzip."""
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            if format == "parquet":
                reader = ParquetReader(stack.enter_context(pa.OSFile(str(path))), layout, kept)
                yield from ((t, (t.numbers[-1] + 1) / reader.rows) for t in reader if len(t))
            elif format == "arrow":
                buffer = stack.enter_context(pa.memory_map(str(path))).read_buffer()
                yield from ((table, 0.0) for table in read_arrow(buffer, layout, kept))
            else:
                share = _share_read(file)
                if path.suffix.lower() == ".gz":
                    file = cast(IO[bytes], stack.enter_context(gzip.open(file)))
                if format == "csv":
                    tables = read_csv(file, layout, options)
                else:
                    tables = read_jsonl(file, [*layout.names, *kept], options)
                yield from ((table, share()) for table in tables)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"cannot read {str(path)!r}: {why}") from error


def _share_read(file: IO[bytes]) -> Callable[[], float]:
    size = (
        os.fstat(file.fileno()).st_size if file.seekable() and file is not sys.stdin.buffer else 0
    )
    return lambda: file.tell() / size if size else 0.0
