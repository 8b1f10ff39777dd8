"""Tables whose columns are Arrow arrays, as Parquet and Arrow files give them."""

from typing import Any

import numpy as np
import pyarrow as pa

from shapeserve.tasks.tables.table import (
    Cells,
    Column,
    Table,
    Unreadable,
    check_width,
    unclear_categories,
)


class ArrowTable(Table):
    def __init__(self, data: Any, start: int = 0, source: Table | None = None) -> None:
        """`data` is a table or a record batch. It may have only some of the `source`'s columns."""
        self._data, own = data, data.schema.names
        self.names = own if source is None else source.names
        check_width(len(self.names))
        self.index_names = _index_names(data.schema) if source is None else source.index_names
        self._places = None if len(own) == len(self.names) else {n: at for at, n in enumerate(own)}
        self.numbers = range(start, start + data.num_rows)

    def column(self, index: int) -> Any:
        """Nulls, if that column was not read."""
        if (at := index if self._places is None else self._places.get(self.names[index])) is None:
            return pa.nulls(len(self))
        array = self._data.column(at)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        return array

    def cells(self, index: int, column: Column) -> Cells:
        array = self.column(index)
        is_category = pa.types.is_dictionary(array.type) and is_number(array.type.value_type)
        if is_category and (unclear := unclear_categories(array.dictionary.to_pylist(), column)):
            return [unclear] * len(self)
        return _cells(array)

    def holds_lists(self, index: int) -> bool:
        return is_list(self.column(index).type)

    def _keep(self, rows: slice) -> None:
        self._data = self._data[rows]


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def decoded(array: Any) -> Any:
    """Without a dictionary, and with no views, which few of Arrow's functions take."""
    if pa.types.is_dictionary(array.type):
        return decoded(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def _index_names(schema: Any) -> frozenset[str]:
    match schema.pandas_metadata:
        case {"index_columns": list(columns)}:
            return frozenset(name for name in columns if isinstance(name, str))
    return frozenset()


def _cells(array: Any) -> Cells:
    kind = (array := decoded(array)).type
    if pa.types.is_floating(kind) or (is_number(kind) and not array.null_count):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    if is_list(kind) and is_number(kind.value_type) and not array.flatten().null_count:
        return list(array.to_numpy(zero_copy_only=False))
    while is_list(kind):
        kind = kind.value_type
    if is_number(kind) or is_text(kind) or pa.types.is_decimal(kind) or kind == pa.null():
        return list(array.to_pylist())
    why = f"a model takes no {array.type}; convert the column as it was converted for training"
    return [Unreadable(why)] * len(array)
