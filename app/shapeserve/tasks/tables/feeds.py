"""From a table to a model's inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shapeserve.errors import InvalidRequest, ShapeMismatch
from shapeserve.tasks.tables.cells import convert, convert_lists
from shapeserve.tasks.tables.layout import Layout, Source
from shapeserve.tasks.tables.table import BadRow, Table
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Tensors
from shapeserve.wire.limits import Limits

# Few enough that no call on one column holds the GIL for long.
PIECE_ROWS = 1 << 14


class GoodRows(NamedTuple):
    feeds: Tensors  # empty if no row is good
    positions: Array  # of those rows, in the table
    bad: dict[int, BadRow]  # the others, by position


def good_rows(table: Table, layout: Layout, sources: list[Source]) -> GoodRows:
    bad: dict[int, BadRow] = {}
    feeds, lists = {}, {}
    for spec, indices, holds_lists in sources:
        columns = []
        for at, index in enumerate(indices):
            column = layout.column(spec, at)
            codes = None if holds_lists else layout.codes.get((spec.name, at))
            cells = codes.read(table, index) if codes else table.cells(index, column)
            if holds_lists:
                lists[spec.name], problems = convert_lists(cells, spec)
            else:
                array, problems = convert(cells, column)
                columns.append(array)
            for row, why in problems.items():
                bad.setdefault(row, table.bad_row(row, index, why))
        if not holds_lists:
            matrix = np.array(columns, spec.dtype.numpy).reshape(len(columns), len(table))
            is_vector = len(spec.shape.dims or ()) == 1
            feeds[spec.name] = matrix[0] if is_vector else np.ascontiguousarray(matrix.T)
    positions = np.arange(len(table))
    if bad:
        positions = np.delete(positions, [*bad])
        feeds = {name: array[positions] for name, array in feeds.items()}
    if not len(positions):
        return GoodRows({}, positions, bad)
    feeds |= {
        name: np.stack([rows[at] for at in positions.tolist()]) for name, rows in lists.items()
    }
    return GoodRows(feeds, positions, bad)


class Feeds(NamedTuple):
    tensors: Tensors
    rows: int
    empty_rows: int


def all_rows(tables: Iterable[Table], layout: Layout, limits: Limits | None = None) -> Feeds:
    """`tables` are the parts of one. Raises at its first bad row."""
    parts: list[Tensors] = []
    rows = empty_rows = 0
    for table in tables:
        empty_rows += table.empty_rows
        if not len(table):
            raise_first(table.unreadable)
            continue
        sources, rows = layout.sources(table), rows + len(table)
        if limits is not None:
            for spec, indices, _ in sources:
                limits.check_tensor(spec.name, (rows, len(indices)), spec.dtype)
        for piece in table.pieces(PIECE_ROWS):
            good = good_rows(piece, layout, sources)
            raise_first([*piece.unreadable, *good.bad.values()])
            parts.append(good.feeds)
    if not rows:
        raise no_rows()
    return Feeds(parts[0] if len(parts) == 1 else _joined(parts), rows, empty_rows)


def no_rows() -> InvalidRequest:
    return InvalidRequest("the table has no rows")


def raise_first(bad: Iterable[BadRow]) -> None:
    if first := min(bad, key=lambda row: row.number, default=None):
        raise first.error()


def _joined(parts: list[Tensors]) -> Tensors:
    for name in parts[0]:
        if len({part[name].shape[1:] for part in parts}) > 1:
            raise ShapeMismatch(f"the lists of column {name!r} differ in shape", tensor=name)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
