"""Tables in parsed JSON: records, rows with a list of names, and a list for each column."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from shapeserve.errors import InvalidRequest, quote, suggest
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.names import exported, folded
from shapeserve.tasks.tables.table import Cells, Column, Table, Unreadable, check_width
from shapeserve.wire.json_blocks import Block, plain

_SPLIT_KEYS = ("columns", "data", "index")


class RecordTable(Table):
    """A key that only some records have is a missing value in the others."""

    has_order = False

    def __init__(
        self, records: Sequence[dict[str, Any]], numbers: Sequence[int], names: Iterable[str] = ()
    ) -> None:
        """`names` are columns that it has besides the records' keys."""
        self._records, self.numbers = records, numbers
        keys = dict.fromkeys(names)
        for record in records:
            keys.update(record)
        check_width(len(keys))
        self.names = list(keys)

    def column(self, index: int) -> list[Any]:
        name = self.names[index]
        return [record.get(name) for record in self._records]

    def cells(self, index: int, column: Column) -> Cells:
        name = self.names[index]
        try:
            return [record[name] for record in self._records]
        except KeyError:
            others = self._spellings[exported(folded(name))]
            return [r[name] if name in r else _absent(r, name, others) for r in self._records]

    def holds_lists(self, index: int) -> bool:
        name = self.names[index]
        given = (record[name] for record in self._records if record.get(name) is not None)
        return isinstance(next(given, None), list | Block)

    def _keep(self, rows: slice) -> None:
        self._records = self._records[rows]

    @cached_property
    def _spellings(self) -> dict[str, set[str]]:
        spellings: dict[str, set[str]] = {}
        for name in self.names:
            spellings.setdefault(exported(folded(name)), set()).add(name)
        return spellings


def _absent(record: dict[str, Any], name: str, spellings: set[str]) -> Unreadable | None:
    if len(spellings) > 1 and (other := next(filter(spellings.__contains__, record), None)):
        return Unreadable(f"this record has {quote(other)} instead; spell it one way, or give null")
    return None


class ColumnTable(Table):
    has_order = False

    def __init__(self, columns: Mapping[str, list[Any]]) -> None:
        check_width(len(columns))
        self.names, self._columns = list(columns), list(columns.values())
        self.numbers = range(len(self._columns[0]))
        for name, cells in columns.items():
            if len(cells) != len(self):
                raise InvalidRequest(
                    f"column {quote(name)} has {len(cells)} rows, and column "
                    f"{quote(self.names[0])} has {len(self)}",
                    column=name,
                )

    def column(self, index: int) -> list[Any]:
        return self._columns[index]

    def holds_lists(self, index: int) -> bool:
        return False

    def _keep(self, rows: slice) -> None:
        self._columns = [cells[rows] for cells in self._columns]


class RowTable(Table):
    def __init__(self, names: Sequence[str], rows: list[list[Any]]) -> None:
        check_width(len(names))
        self.names, self._rows, self.numbers = names, rows, range(len(rows))

    def column(self, index: int) -> list[Any]:
        return [row[index] for row in self._rows]

    def holds_lists(self, index: int) -> bool:
        given = (row[index] for row in self._rows if row[index] is not None)
        return isinstance(next(given, None), list | Block)

    def _keep(self, rows: slice) -> None:
        self._rows = self._rows[rows]


def from_records(given: Any, field: str) -> Table:
    records = plain(given)
    if type(records) is not list:
        raise InvalidRequest(f"{field} must be a list of objects, got {quote(records)}")
    for at, record in enumerate(records):
        if type(record) is not dict:
            raise InvalidRequest(f"{field}[{at}] must be an object, got {quote(record)}", row=at)
    return RecordTable(records, range(len(records)))


def from_split(given: Any, field: str) -> Table:
    """What pandas writes with `orient="split"`."""
    if type(given) is not dict or type(data := plain(given.get("data"))) is not list:
        raise InvalidRequest(f"{field} must be an object with the lists 'columns' and 'data'")
    for key in given.keys() - set(_SPLIT_KEYS):
        hint = suggest(key, _SPLIT_KEYS, "keys")
        raise InvalidRequest(f"{field} has the unknown key {quote(key)}", hint=hint)
    rows = [plain(row) for row in data]
    if (names := plain(given.get("columns"))) is None:
        names = [*range(len(rows[0]))] if rows and type(rows[0]) is list else []
    if type(names) is not list or not set(map(type, names)) <= {str, int}:
        raise InvalidRequest(f"{field}.columns must be a list of names, got {quote(names)}")
    for at, row in enumerate(rows):
        if type(row) is not list or len(row) != len(names):
            wanted = f"a list of {len(names)} values"
            raise InvalidRequest(f"{field}.data[{at}] must be {wanted}, got {quote(row)}", row=at)
    return RowTable([*map(str, names)], rows)


def are_columns(inputs: Any, layout: Layout) -> bool:
    """Whether a request's `inputs` are flat lists, which as tensors would lack an axis."""
    if type(inputs) is not dict or not (inputs and layout.is_named and layout.has_matrix):
        return False
    if not all(map(_is_flat, inputs.values())):
        return False
    # These keys belong to tensors, and must not be ignored as spare columns.
    return (inputs.keys() - set(layout.names)).isdisjoint(("data", "rows", *layout.wide_inputs))


def from_columns(inputs: dict[str, Any]) -> Table:
    return ColumnTable({name: plain(cells) for name, cells in inputs.items()})


def _is_flat(cells: Any) -> bool:
    if isinstance(cells, Block):
        return len(cells.shape) == 1 and cells.shape[0] > 0
    return type(cells) is list and bool(cells) and not isinstance(cells[0], list | dict | Block)
