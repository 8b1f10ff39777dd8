"""pandas and polars frames, and Arrow's tables. Their libraries are never imported first here."""

import sys
from typing import Any, Literal

import numpy as np

from shapeserve.tasks.tables.table import Cells, Column, Table, check_width, unclear_categories

Library = Literal["pandas", "polars", "pyarrow"]
_CLASSES: dict[Library, str] = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "Table"}


def library_of(value: object) -> Library | None:
    """None if it is not a frame."""
    for library, name in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def table_of(frame: Any) -> Table:
    if (library := library_of(frame)) == "pyarrow":
        from shapeserve.tasks.tables.arrow import ArrowTable

        return ArrowTable(frame)
    return _PandasTable(frame) if library == "pandas" else _PolarsTable(frame)


class _FrameTable(Table):
    def __init__(self, frame: Any) -> None:
        check_width(len(frame.columns))
        self._frame, self.names = frame, [*map(str, frame.columns)]
        self.numbers = range(len(frame))

    def holds_lists(self, index: int) -> bool:
        given = (cell for cell in self.column(index) if cell is not None)
        return isinstance(next(given, None), list | tuple | np.ndarray)


class _PandasTable(_FrameTable):
    def column(self, index: int) -> list[Any]:
        series = self._frame.iloc[:, index]
        cells = zip(series.tolist(), series.isna().tolist(), strict=True)
        return [None if is_missing else cell for cell, is_missing in cells]

    def cells(self, index: int, column: Column) -> Cells:
        series = self._frame.iloc[:, index]
        is_category = series.dtype.name == "category"
        if is_category and (unclear := unclear_categories(series.cat.categories.tolist(), column)):
            return [unclear] * len(self)
        is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
        return np.asarray(series) if is_plain else self.column(index)

    def _keep(self, rows: slice) -> None:
        self._frame = self._frame.iloc[rows]


class _PolarsTable(_FrameTable):
    def column(self, index: int) -> list[Any]:
        return list(self._frame.to_series(index).to_list())

    def cells(self, index: int, column: Column) -> Cells:
        series = self._frame.to_series(index)
        is_plain = series.dtype.is_float() or (series.dtype.is_integer() and not series.has_nulls())
        return np.asarray(series.to_numpy()) if is_plain else self.column(index)

    def _keep(self, rows: slice) -> None:
        self._frame = self._frame[rows]
