"""Write CSV that a spreadsheet can open safely."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from shapeserve.tasks.tables.arrow import is_text

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^ *[+-]?[0-9.,]*([0-9.,][eE][+-]?[0-9]+)? *$"


def csv_header(names: Sequence[str], delimiter: str = ",") -> bytes:
    text = io.StringIO()
    # With only \n as the line's end, a \r in a name would not be quoted.
    csv.writer(text, delimiter=delimiter).writerow(_defused(pa.array(names)).to_pylist())
    return text.getvalue().removesuffix("\r\n").encode() + b"\n"


def csv_rows(table: Any, delimiter: str = ",") -> bytes:
    columns = [_defused(column) if is_text(column.type) else column for column in table.columns]
    table = pa.table(columns, table.column_names)
    # pyarrow quotes every text or none. A lone empty cell needs them, or it is an empty line.
    if len(columns) > 1:
        with suppress(pa.ArrowInvalid):
            return _written(table, delimiter, "none")
    return _written(table, delimiter, "needed")


def _written(table: Any, delimiter: str, quoting: str) -> bytes:
    sink = pa.BufferOutputStream()
    options = arrow_csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style=quoting
    )
    arrow_csv.write_csv(table, sink, options)
    return bytes(sink.getvalue())


def _defused(texts: Any) -> Any:
    """An apostrophe in front makes a spreadsheet take a formula for text."""
    if not pc.any(is_formula := pc.match_substring_regex(texts, _FORMULA)).as_py():
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
