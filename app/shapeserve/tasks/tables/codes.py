"""Turn categories into the codes that a model was trained on, which its export does not list."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from shapeserve.errors import InvalidSettings, quote, suggest
from shapeserve.graph.columns import ColumnUse
from shapeserve.tasks.tables.table import Cells, Column, Table, Unreadable
from shapeserve.tensors.dtypes import INT64, STRING
from shapeserve.wire.json_blocks import plain


class Codes:
    def __init__(self, column: str, categories: Sequence[str] | Sequence[int]) -> None:
        self._codes: dict[Any, int] = {each: code for code, each in enumerate(categories)}
        if not categories or len(self._codes) < len(categories):
            raise InvalidSettings(f"`categories` must list each one of {quote(column)} once")
        self.categories = tuple(categories)
        texts = frozenset(each for each in categories if isinstance(each, str))
        self._column = Column(STRING if texts else INT64, ColumnUse(categories=texts))

    def read(self, table: Table, index: int) -> Cells:
        cells = table.cells(index, self._column)
        return [*map(self._code, cells if isinstance(cells, list) else cells.tolist())]

    def _code(self, cell: Any) -> int | Unreadable | None:
        if cell is None or isinstance(cell, Unreadable):
            return cell
        if isinstance(cell, float) and math.isnan(cell):
            return None
        if isinstance(cell, str | int | float) and cell in self._codes:
            return self._codes[cell]
        hint = suggest(str(cell), [*map(str, islice(self._codes, 1000))], "categories")
        return Unreadable(f"the model has no category {quote(plain(cell))}; {hint}")
