"""Send a frame as Arrow, and read the reply as a frame of the same library."""

from typing import Any

import httpx

from shapeserve.errors import InvalidValue, quote
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.tasks.tables.formats import ARROW
from shapeserve.tasks.tables.frames import library_of


def request(frame: Any) -> dict[str, Any]:
    require_arrow("sending a frame")
    import pyarrow as pa

    library, sink = library_of(frame), pa.BufferOutputStream()
    table = _from_pandas(frame) if library == "pandas" else frame
    table = frame.to_arrow() if library == "polars" else table
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"content": bytes(sink.getvalue()), "headers": {"content-type": ARROW, "accept": ARROW}}


def results(frame: Any, reply: httpx.Response) -> Any:
    """A pandas frame gets its own index back, so that the two can be joined."""
    import pyarrow as pa

    table = pa.ipc.open_stream(reply.content).read_all()
    if (library := library_of(frame)) == "polars":
        return type(frame)(table)
    return table.to_pandas().set_axis(frame.index) if library == "pandas" else table


def _from_pandas(frame: Any) -> Any:
    import pyarrow as pa

    names, arrays = [*map(str, frame.columns)], []
    for at, name in enumerate(names):
        column = frame.iloc[:, at]
        column = column.sparse.to_dense() if hasattr(column, "sparse") else column
        try:
            arrays.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise InvalidValue(
                f"column {quote(name)} cannot be sent: {str(error)[:200]}",
                hint="give it one type with astype, or drop it if the model does not take it",
                column=name,
            ) from error
    return pa.Table.from_arrays(arrays, names)
