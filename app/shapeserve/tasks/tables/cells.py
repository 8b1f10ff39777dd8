"""Convert one column's cells to the model's dtype, and say which cannot be."""

import math
from contextlib import suppress
from decimal import Decimal
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from shapeserve.errors import InvalidValue, ShapeserveError, quote, suggest
from shapeserve.tasks.tables.table import Cells, Column, Unreadable
from shapeserve.tensors.convert import cast, from_lists, to_array
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import TensorSpec, check_shape
from shapeserve.wire.json_blocks import plain

Problems: TypeAlias = dict[int, str]  # by position

_NUMBERS = {int, float, bool, NoneType}
_WANTED = {"bool": "true or false", "int": "an integer", "float": "a number", "string": "text"}


def convert(cells: Cells, column: Column) -> tuple[Array, Problems]:
    """The array holds a filler where there is a problem."""
    with suppress(ShapeserveError, OverflowError):
        if (array := _at_once(cells, column)) is not None:
            return array, {}
    listed = cells.tolist() if isinstance(cells, np.ndarray) else cells
    values = [_value(cell, column) for cell in listed]
    with suppress(ShapeserveError):
        return from_lists(values, column.dtype, ""), {}
    return _one_by_one(values, column)


def _at_once(cells: Cells, column: Column) -> Array | None:
    dtype, use = column
    if isinstance(cells, np.ndarray):
        return None if dtype.kind == "string" else cast(cells, dtype, "")
    types = set(map(type, cells))
    if dtype.kind == "float" and types <= _NUMBERS:
        return cast(np.array(cells, np.float64), dtype, "")
    if dtype.kind == "string" and types <= {str, NoneType}:
        if NoneType in types:
            if use.refuses_missing:
                return None
            marker = use.marker or ""
            cells = [marker if cell is None else cell for cell in cells]
        if use.refuses_unknown and not set(cells) - use.categories <= {use.marker}:
            return None
        return from_lists(cells, dtype, "")
    return from_lists(cells, dtype, "") if types == {int} else None


def _value(cell: Any, column: Column) -> Any:
    """A plain value of the column's kind, though perhaps outside its range, or `Unreadable`."""
    kind, use = column.dtype.kind, column.use
    if isinstance(cell, np.number | np.bool_ | np.str_):
        cell = cell.item()
    if isinstance(cell, Decimal):
        is_whole = kind != "float" and cell.is_finite() and cell == cell.to_integral_value()
        cell = int(cell) if is_whole else float(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        if use.refuses_missing:
            return Unreadable(
                "the value is missing, and the model does not show whether its category 'None' "
                "stands for that; if it does, give the text 'None'"
            )
        if kind == "float" or use.marker is not None:
            return math.nan if kind == "float" else use.marker
        if kind != "string" or (use.refuses_unknown and "" not in use.categories):
            wanted = "a category" if kind == "string" else _WANTED[kind]
            return Unreadable(f"the value is missing, and the model needs {wanted} here")
        return ""
    if kind == "string" and isinstance(cell, str):
        if use.refuses_unknown and cell not in use.categories and cell != use.marker:
            hint = suggest(cell, sorted(use.categories)[:1000], "categories")
            return Unreadable(f"the model has no category {quote(cell)}; {hint}")
        return cell
    if kind != "string" and isinstance(cell, int | float):
        return int(cell) if isinstance(cell, bool) else cell
    if kind == "float" and isinstance(cell, str) and cell in ("NaN", "Infinity", "-Infinity"):
        return float(cell)
    if isinstance(cell, Unreadable):
        return cell
    hint = "; give it as text, which keeps any zeros in front" * isinstance(cell, int | float)
    got = f"the text {quote(cell)}" if isinstance(cell, str) else quote(plain(cell))
    return Unreadable(f"expected {_WANTED[kind]}, got {got}{hint}")


def _one_by_one(values: list[Any], column: Column) -> tuple[Array, Problems]:
    dtype = column.dtype
    filler = "" if dtype.kind == "string" else 0
    problems = {at: value.why for at, value in enumerate(values) if isinstance(value, Unreadable)}
    values = [filler if at in problems else value for at, value in enumerate(values)]
    with suppress(ShapeserveError):
        return from_lists(values, dtype, ""), problems
    for at, value in enumerate(values):
        try:
            from_lists(value, dtype, "")
        except InvalidValue as error:
            problems[at], values[at] = _without_input(error), filler
    return from_lists(values, dtype, ""), problems


def convert_lists(cells: Cells, spec: TensorSpec) -> tuple[dict[int, Array], Problems]:
    """Each cell is a whole row of the input. Gives the good ones, by position."""
    rows: dict[int, Array] = {}
    problems: Problems = {}
    shape, count = None, spec.shape.dims[0].nearest(1) if spec.shape.dims else 1
    for at, cell in enumerate(cells):
        try:
            if cell is None:
                raise InvalidValue("the list is missing")
            row = to_array(plain(cell), spec.dtype, spec.name)
            check_shape(spec.name, spec.shape, (count, *row.shape))
            if row.shape != (shape := row.shape if shape is None else shape):
                raise InvalidValue(f"expected the shape {list(shape)} like the rows before it")
            rows[at] = row
        except ShapeserveError as error:
            problems[at] = str(error)
    return rows, problems


def _without_input(error: InvalidValue) -> str:
    return str(error).partition(": ")[2]
