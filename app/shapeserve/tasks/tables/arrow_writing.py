"""Results as an Arrow table, and that as the bytes of each format."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from shapeserve.tasks.tables.csv.writing import csv_header, csv_rows
from shapeserve.tasks.tables.formats import Format
from shapeserve.tasks.tables.results import Results
from shapeserve.tensors.dtypes import Array

_PIECE_CELLS = 1 << 18


def arrow_columns(results: Results, as_lists: Collection[str] = ()) -> dict[str, Any]:
    """Each output that is named in `as_lists` stays one column."""
    flat = {name: array for name, array in results.arrays.items() if name not in as_lists}
    columns = {name: _array(cells) for name, cells in Results(flat, results.labels).columns()}
    for name in results.arrays.keys() - flat.keys():
        array = results.arrays[name]
        columns[name] = pa.FixedSizeListArray.from_arrays(_array(array.ravel()), array.shape[1])
    return columns


def write_results(results: Results, format: Format) -> bytes:
    """In pieces, since pyarrow holds the GIL while it converts texts."""
    step = max(_PIECE_CELLS // results.row_size, 1024)
    starts = range(0, len(results), step)
    pieces = (pa.table(arrow_columns(results[start : start + step])) for start in starts)
    table, sink = pa.concat_tables(pieces), pa.BufferOutputStream()
    if format == "csv":
        return csv_header(table.column_names) + csv_rows(table)
    if format == "parquet":
        import pyarrow.parquet as pq

        pq.write_table(table, sink)
    else:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return bytes(sink.getvalue())


def _array(cells: Array) -> Any:
    if cells.dtype.kind == "O":
        return pa.array(cells, pa.string())
    return pa.array(cells.astype(np.float32) if cells.dtype == np.float16 else cells)
