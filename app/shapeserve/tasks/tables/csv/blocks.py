"""Split a block of CSV lines into columns of text.

pyarrow reads a block in which each line is one whole row. Any other goes to the standard library,
which tells each row's line, and notices a quote that swallows the rows after it.
"""

import csv
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from shapeserve.errors import InvalidRequest
from shapeserve.tasks.tables.csv.header import Header, read_rows
from shapeserve.tasks.tables.table import BadRow
from shapeserve.tasks.tables.text_file import MAX_ROW_CHARACTERS, split_lines

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


class Block(NamedTuple):
    columns: list[Any]  # with a null for each empty cell
    lines: Sequence[int]  # where each row starts
    unreadable: Sequence[BadRow] = ()
    empty_rows: int = 0
    rest: str = ""  # a last row whose quote is still open


def split_block(text: str, lines: range, header: Header) -> Block:
    """`lines` are the numbers of the text's lines."""
    if header.pads_cells and '"' in text:  # pyarrow knows no quote after a space
        return _row_by_row(text, lines, header)
    if (columns := _regular(text, len(lines), header)) is None:
        return _row_by_row(text, lines, header)
    return Block([*map(_without_padding, columns)] if header.pads_cells else columns, lines)


def bad_quote(line: int, header: Header) -> InvalidRequest:
    return InvalidRequest(
        f"line {line}: a quote is opened and not closed, so the rows after it cannot be told apart",
        hint='put a cell that has a quote in quotes, and write that quote twice, as in "5"" pipe"; '
        f"or add {header.options.spelt('quoting', False)}",
        line=line,
    )


def _regular(text: str, count: int, header: Header) -> list[Any] | None:
    data, names = pa.BufferOutputStream(), [*map(str, range(len(header.names)))]
    data.write(text.encode())
    data.write(b"\r\n")  # one more row, unless a quote is open
    try:
        table = arrow_csv.read_csv(
            buffer := data.getvalue(),
            arrow_csv.ReadOptions(
                use_threads=False, block_size=buffer.size + 1, column_names=names
            ),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=header.options.quoting is not False and '"',
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != count + 1:
        return None
    columns = [column.chunk(0) for column in table.combine_chunks()[:count].columns]
    return None if _has_empty_row(columns) else columns


def _has_empty_row(columns: list[Any]) -> bool:
    empty = None
    for texts in columns:
        own = pc.or_kleene(texts.is_null(), pc.utf8_is_space(texts))
        if not (empty := own if empty is None else pc.and_(empty, own)).true_count:
            return False
    return True


def _without_padding(texts: Any) -> Any:
    texts = pc.utf8_ltrim(texts, " ")
    return pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)


def _row_by_row(text: str, numbers: range, header: Header) -> Block:
    lines, width = [*split_lines(text)], len(header.names)
    read = partial(
        read_rows, delimiter=header.delimiter, options=header.options, pads_cells=header.pads_cells
    )
    reader = read(lines, strict=True)
    rows, starts, unreadable, empty_rows = [], [], [], 0
    while (start := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            if "end of data" in str(error):
                break
            # Within one line, text after a closing quote joins the cell, as pyarrow has it too.
            lenient = read([lines[start], "\n"])
            cells = next(lenient)
            if reader.line_num > start + 1 or lenient.line_num > 1:
                raise bad_quote(numbers[start], header) from None
        if reader.line_num > start + 1:
            _refuse_joined_rows(lines[start : reader.line_num], numbers[start], header)
        # In a file of one column, "" is how pandas writes a missing value.
        if not "".join(cells).strip() and not (width == 1 and '"' in lines[start]):
            empty_rows += 1
        elif len(cells) == width:
            rows.append(cells)
            starts.append(numbers[start])
        else:
            content = "".join(lines[start : reader.line_num]).rstrip("\r\n")
            why = _wrong_count(len(cells), header)
            unreadable.append(BadRow("line", numbers[start], None, why, content))
    columns = [pa.array([row[at] or None for row in rows], pa.string()) for at in range(width)]
    return Block(columns, starts, unreadable, empty_rows, "".join(lines[start:]))


def _refuse_joined_rows(lines: list[str], line: int, header: Header) -> None:
    """Files with tabs or bars often have no quoting, and prose has neither on each of its lines."""
    mark, spelt = header.delimiter, header.options.spelt
    if header.options.quoting or mark in ",; ":
        return
    if all(0 < text.count(mark) == len(header.names) - 1 for text in lines):
        raise InvalidRequest(
            f"lines {line} to {line + len(lines) - 1} may be rows with quotes in their text, "
            "or one row with a quoted cell",
            hint=f"say which with {spelt('quoting', False)} or {spelt('quoting', True)}",
            line=line,
        )


def _wrong_count(count: int, header: Header) -> str:
    hint = f"; put quotes around a cell that holds {header.delimiter!r}"
    if (width := len(header.names)) == 1 and header.delimiter == ",":
        hint += f", or add {header.options.spelt('decimal', ',')} for numbers"
    return (
        f"expected {width} cells like line {header.start + 1}, got {count}{hint * (count > width)}"
    )
