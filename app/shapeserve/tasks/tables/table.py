"""Some rows with named columns, whatever they were read from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

from shapeserve.errors import InvalidValue, TooLarge, quote
from shapeserve.tensors.dtypes import Array, DType

if TYPE_CHECKING:  # the client has no other use for onnx
    from shapeserve.graph.columns import ColumnUse

MAX_COLUMNS = 1 << 16

# Python values, with None for a missing one, or else an array of numbers.
Cells: TypeAlias = list[Any] | Array
Unit: TypeAlias = Literal["line", "row"]


class Column(NamedTuple):
    """What the model wants of one column."""

    dtype: DType
    use: "ColumnUse"


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a cell that has no value of the wanted type."""

    why: str


class BadRow(NamedTuple):
    unit: Unit
    number: int
    column: str | None
    why: str
    text: str | None = None  # as the file has it, if it could not be split into cells

    def error(self) -> InvalidValue:
        place, facts = f"{self.unit} {self.number}", dict[str, Any]({self.unit: self.number})
        if self.column is not None:
            place, facts["column"] = f"{place}, column {quote(self.column)}", self.column
        return InvalidValue(f"{place}: {self.why}", **facts)


class Table(ABC):
    """Lines count from 1, as in an editor, and rows from 0, as in a list."""

    names: Sequence[str]
    numbers: Sequence[int]  # each row's, in its source
    unit: Unit = "row"
    index_names: Collection[str] = ()  # of the columns that hold a frame's index
    has_order = True  # whether its columns do
    unreadable: Sequence[BadRow] = ()  # these lay among its rows, and are not rows of it
    empty_rows = 0  # likewise

    def __len__(self) -> int:
        return len(self.numbers)

    @abstractmethod
    def column(self, index: int) -> Any:
        """As it was given: a list, or an Arrow array."""

    def cells(self, index: int, column: Column) -> Cells:
        cells: Cells = self.column(index)
        return cells

    @abstractmethod
    def holds_lists(self, index: int) -> bool: ...

    @abstractmethod
    def _keep(self, rows: slice) -> None:
        """Drop the other rows from the data of a fresh copy."""

    def pieces(self, most_rows: int) -> Iterator[Self]:
        if len(self) <= most_rows:
            yield self
            return
        for start in range(0, len(self), most_rows):
            piece, rows = copy.copy(self), slice(start, start + most_rows)
            piece.numbers = self.numbers[rows]
            piece._keep(rows)
            after = self.numbers[start - 1] if start else -1
            until = piece.numbers[-1] if rows.stop < len(self) else float("inf")
            piece.unreadable = [bad for bad in self.unreadable if after < bad.number < until]
            piece.empty_rows = 0 if start else self.empty_rows
            yield piece

    def bad_row(self, at: int, index: int | None, why: str) -> BadRow:
        return BadRow(
            self.unit, self.numbers[at], None if index is None else self.names[index], why
        )


def unclear_categories(categories: list[Any], column: Column) -> Unreadable | None:
    """LightGBM and XGBoost learn a category's code, and their exports do not say which it is."""
    are_numbers = all(isinstance(each, int | float) for each in categories)
    if column.dtype.kind != "float" or not are_numbers or categories == [*range(len(categories))]:
        return None
    return Unreadable(
        "a category column of numbers may stand for its values or its codes; give .cat.codes "
        "to a model from LightGBM or XGBoost, and otherwise .astype(float)"
    )


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise TooLarge(
            f"the table has {columns} columns, and the limit is {MAX_COLUMNS}",
            hint="put a wide tensor in one column of lists",
            limit=MAX_COLUMNS,
        )
