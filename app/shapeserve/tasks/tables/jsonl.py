"""Read JSON Lines: one record a line."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import IO, Any

from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.tables.names import find_columns
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.records import RecordTable
from shapeserve.tasks.tables.table import BadRow, Table
from shapeserve.tasks.tables.text_file import TextFile, split_lines
from shapeserve.wire.json_blocks import unique_keys

_decode = json.JSONDecoder(object_pairs_hook=unique_keys).decode


def read_jsonl(file: IO[bytes], wanted: Sequence[str], options: ReadOptions) -> Iterator[Table]:
    """A `wanted` key may first appear far down. Then the file is read that far twice."""
    with closing(TextFile(file, options)) as text:
        tables = _tables(text, ())
        if (first := next(tables, None)) is None:
            return
        last = first
        while not _has_all(last, wanted) and (table := next(tables, None)) is not None:
            last = table
        if last is first:
            yield first
        else:
            text.rewind()
            tables = _tables(text, last.names)
        yield from tables


def _has_all(table: Table, wanted: Sequence[str]) -> bool:
    return find_columns(wanted, table.names).keys() >= set(wanted)


def _tables(text: TextFile, names: Sequence[str]) -> Iterator[Table]:
    line = 0
    while block := text.read():
        records, numbers, unreadable, empty_rows = [], [], [], 0
        for content in split_lines(block):
            line += 1
            if content.isspace():
                empty_rows += 1
            elif isinstance(record := _record(content), str):
                unreadable.append(BadRow("line", line, None, record, content.rstrip("\r\n")))
            else:
                records.append(record)
                numbers.append(line)
        # A key that earlier lines had is still a column, though none of these has it.
        table = RecordTable(records, numbers, names)
        names = table.names
        table.unit, table.unreadable, table.empty_rows = "line", unreadable, empty_rows
        yield table


def _record(line: str) -> dict[str, Any] | str:
    """Or else what is wrong with it."""
    try:
        record = _decode(line)
    except json.JSONDecodeError as error:
        return f"not valid JSON: {error.msg} at character {error.pos + 1}; write one object a line"
    except (InvalidRequest, ValueError, RecursionError) as error:
        return str(error)
    return record if type(record) is dict else f"expected one object a line, got {quote(record)}"
