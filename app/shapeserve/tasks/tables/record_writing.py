"""Write results as JSON records."""

from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from shapeserve.tasks.tables.results import Results
from shapeserve.tensors.dtypes import Array
from shapeserve.wire.json_reply import dumps, encode_data, encode_rows

_ELEMENTS_A_CELL = 4  # it takes as long to encode as so many numbers


def record_list(results: Results) -> Any:
    """Ready for `json_reply`."""

    def encode(start: int, end: int) -> orjson.Fragment:
        return orjson.Fragment(b"[%b]" % b",".join(record_texts(results[start:end])))

    return encode_rows(len(results), _ELEMENTS_A_CELL * results.row_size, encode)


def record_texts(results: Results, kept: Mapping[str, list[Any]] | None = None) -> list[bytes]:
    """One object for each row. `kept` columns come first."""
    slots: list[Iterator[bytes]] = [map(dumps, values) for values in (kept or {}).values()]
    for name, array in results.arrays.items():
        if name in results.labels or array.ndim == 1:
            slots += [iter(_elements(array))] * (array.shape[1] if array.ndim > 1 else 1)
        else:
            slots.append(map(dumps, map(encode_data, array)))
    form = record_form(results, kept or {})
    return [form % cells for cells in zip(*slots, strict=True)]


def record_form(results: Results, kept: Mapping[str, object]) -> bytes:
    """A record with `%b` for each value."""
    fields = [_key(name) + b"%b" for name in kept]
    for name in results.arrays:
        labelled = b",".join(_key(label) + b"%b" for label in results.labels.get(name, ()))
        fields.append(_key(name) + (b"{%b}" % labelled if labelled else b"%b"))
    return b"{%b}" % b",".join(fields)


def _key(name: str) -> bytes:
    return dumps(name).replace(b"%", b"%%") + b":"


def _elements(array: Array) -> list[bytes]:
    if array.dtype.kind == "O":
        return [*map(orjson.dumps, array.ravel().tolist())]
    return dumps(encode_data(array.ravel()))[1:-1].split(b",")
