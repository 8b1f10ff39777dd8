"""Read a CSV file as tables of text. The model's dtypes decide what each cell means."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import IO, Any

from shapeserve.errors import quote
from shapeserve.tasks.tables.csv.blocks import Block, bad_quote, split_block
from shapeserve.tasks.tables.csv.header import Header, find_header
from shapeserve.tasks.tables.csv.numbers import NumberStyle, read_numbers
from shapeserve.tasks.tables.csv.texts import read_texts
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.table import BadRow, Cells, Column, Table
from shapeserve.tasks.tables.text_file import (
    BLOCK_CHARACTERS,
    MAX_ROW_CHARACTERS,
    TextFile,
    count_lines,
    row_too_long,
)

# Each column of a block has a fixed cost, so a wide file has larger blocks.
_CHARACTERS_A_COLUMN, _MAX_BLOCK_CHARACTERS = 16 << 10, 16 << 20
_TOTAL = re.compile(r"\s*(grand total|totals?|sum):?\s*", re.IGNORECASE)


class CsvTable(Table):
    unit = "line"

    def __init__(self, header: Header, block: Block, style: NumberStyle) -> None:
        self.names, self._columns, self._style = header.names, block.columns, style
        self.numbers, self.unreadable, self.empty_rows = block[1:4]

    def column(self, index: int) -> Any:
        return self._columns[index]

    def cells(self, index: int, column: Column) -> Cells:
        if column.dtype.kind == "string":
            return read_texts(self._columns[index], column.use, self._style.options)
        return read_numbers(self._columns[index], column.dtype, self._style)

    def holds_lists(self, index: int) -> bool:
        return False

    def _keep(self, rows: slice) -> None:
        self._columns = [texts[rows] for texts in self._columns]


def read_csv(file: IO[bytes], layout: Layout, options: ReadOptions) -> Iterator[Table]:
    with closing(TextFile(file, options)) as source:
        yield from _tables(source, layout, options)


def _tables(source: TextFile, layout: Layout, options: ReadOptions) -> Iterator[Table]:
    header = find_header(text := source.read(), layout, options)
    style = NumberStyle.of(options, header.delimiter)
    sources = layout.sources(CsvTable(header, Block([], ()), style))
    numeric = [at for spec, indices, _ in sources if spec.dtype.kind != "string" for at in indices]
    for block, is_last in _blocks(source, text[header.characters :], header):
        style = style.shown_by(block.columns[at] for at in numeric)
        if is_last and block.lines and not options.verbatim:
            block = _without_totals(block, header)
        yield CsvTable(header, block, style)


def _blocks(source: TextFile, text: str, header: Header) -> Iterator[tuple[Block, bool]]:
    size = min(_CHARACTERS_A_COLUMN * len(header.names), _MAX_BLOCK_CHARACTERS)
    size, line = max(size, BLOCK_CHARACTERS), header.lines + 1
    text = text or source.read(size)
    while text:
        block = split_block(text, range(line, source.lines + 1), header)
        line = source.lines + 1 - count_lines(block.rest)
        if len(block.rest) > MAX_ROW_CHARACTERS:
            raise row_too_long(line)
        more = source.read(max(size, len(block.rest)))
        if block.rest and not more:
            raise bad_quote(line, header)
        yield block, not more
        text = block.rest + more


def _without_totals(block: Block, header: Header) -> Block:
    """A spreadsheet's totals are numbers like any other, and would be scored as a row."""
    cells = [texts[-1].as_py() or "" for texts in block.columns]
    label = next(filter(None, cells), "")
    if not (_TOTAL.fullmatch(label) and any(cell[-1:].isdigit() for cell in cells)):
        return block
    if label in block.columns[cells.index(label)][:-1].to_pylist():
        return block
    why = (
        f"the last row starts with {quote(label)}, so it may hold totals; remove it, "
        f"or add {header.options.spelt('verbatim', True)} to score it"
    )
    totals = BadRow("line", block.lines[-1], None, why, header.delimiter.join(cells))
    return block._replace(
        columns=[texts[:-1] for texts in block.columns],
        lines=block.lines[:-1],
        unreadable=[*block.unreadable, totals],
    )
