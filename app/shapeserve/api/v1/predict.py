"""`:predict`, as KServe v1 and TensorFlow Serving have it: by rows, or by columns."""

import base64
from typing import Any

import numpy as np
from pydantic import BaseModel

from shapeserve.api.core.by_rows import require_rows_in_front
from shapeserve.api.core.envelopes import read_envelope, read_query
from shapeserve.api.core.handler import Call
from shapeserve.api.core.replies import Reply, json_reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SEQUENCE_KEYS, sequence_in_query
from shapeserve.errors import InvalidRequest, InvalidValue, listing, quote
from shapeserve.serving.servable import Servable
from shapeserve.tensors.signature import Signature, Tensors, Value
from shapeserve.tensors.sizes import size_of
from shapeserve.wire import Body
from shapeserve.wire.binary import decode_base64
from shapeserve.wire.json_blocks import plain
from shapeserve.wire.json_reply import encode_data, encode_rows
from shapeserve.wire.json_tensors import decode_inputs
from shapeserve.wire.json_text import parse_json

_ELEMENTS_A_CALL = 64  # encoding an array at all takes as long as this many of its elements


class PredictV1Request(BaseModel, use_attribute_docstrings=True):
    """Other keys, such as `signature_name`, are let through."""

    instances: Any = None
    """Rows: of the only input, or each an object of values by input name."""
    inputs: Any = None
    """Columns: tensors by name, or the only input's tensor."""


class PredictV1Call(Call):
    """Run a model on `instances` (rows) or `inputs` (columns)."""

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        envelope = read_envelope(PredictV1Request, parse_json(body, self._limits))
        if (envelope.instances is None) == (envelope.inputs is None):
            raise InvalidRequest("give either 'instances' (rows) or 'inputs' (columns)")
        self.sequence = sequence_in_query(read_query(request.target.query, SEQUENCE_KEYS))
        self._by_rows = envelope.inputs is None
        self._given = envelope.instances if self._by_rows else envelope.inputs

    def decode(self, servable: Servable) -> Tensors:
        signature = servable.signature
        given, self._given = self._given, None  # the parsed body is larger than its arrays
        if self._by_rows:
            given = _columns(given, signature)
        elif not _is_named(given, signature):
            given = {signature.only_input().name: given}
        for name, value in given.items():
            if (spec := signature.input(name)).dtype.kind == "string" and spec.kind != "map":
                given[name] = _without_base64(value, name)
        feeds = decode_inputs(given, signature, self._limits)
        if self._by_rows:
            require_rows_in_front(servable, feeds)
        return feeds

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        document: Any
        if self._by_rows:
            require_rows_in_front(servable, results)
        if len(results) == 1:
            [document] = (_encode(name, value) for name, value in results.items())
        elif self._by_rows:
            document = _rows(results)
        else:
            document = {name: _encode(name, value) for name, value in results.items()}
        return json_reply({"predictions" if self._by_rows else "outputs": document})


def _is_named(value: Any, signature: Signature) -> bool:
    return type(value) is dict and (value.keys() != {"b64"} or "b64" in signature.inputs)


def _columns(rows: Any, signature: Signature) -> dict[str, Any]:
    if type(rows) is dict or type(rows) is str:
        raise InvalidRequest("'instances' is a list of rows", hint="columns go under 'inputs'")
    if not (type(rows) is list and rows and _is_named(rows[0], signature)):
        return {signature.only_input().name: rows}
    names = rows[0].keys()
    for position, row in enumerate(rows):
        if type(row) is not dict or row.keys() != names:
            raise InvalidRequest(
                f"instances[{position}] must have the keys {listing(names)}, as the first row has"
            )
    return {name: [row[name] for row in rows] for name in names}


def _without_base64(value: Any, name: str) -> Any:
    value = plain(value)
    if type(value) is list:
        return [item if type(item) is str else _without_base64(item, name) for item in value]
    if type(value) is not dict or value.keys() != {"b64"}:
        return value
    try:
        return decode_base64(value["b64"])
    except ValueError:
        message = f"input {name!r}: {quote(value['b64'])} is not base64"
        raise InvalidValue(message, tensor=name) from None


def _rows(results: Tensors) -> Any:
    present = {name: value for name, value in results.items() if value is not None}
    counts = {
        len(value) if isinstance(value, list) or np.ndim(value) else None
        for value in present.values()
    }
    if len(counts) != 1 or (count := counts.pop()) is None:
        raise InvalidRequest(
            "the outputs do not all have the same number of rows",
            hint="send 'inputs' in place of 'instances', to get them as columns",
        )

    def encode(start: int, end: int) -> list[dict[str, Any]]:
        return [
            {
                name: _encode(name, value[row] if isinstance(value, list) else value[row, ...])
                for name, value in present.items()
            }
            for row in range(start, end)
        ]

    row_size = size_of(present) // (4 * count or 1) + _ELEMENTS_A_CALL * len(present)
    return encode_rows(count, row_size, encode)


def _encode(name: str, value: Value) -> Any:
    if isinstance(value, list):
        return [_encode(name, item) for item in value]
    if isinstance(value, dict):
        return {str(key): encode_data(np.asarray(item)) for key, item in value.items()}
    if value is None:
        return None
    if value.dtype.kind == "O" and name.endswith("_bytes"):
        wrapped = [{"b64": base64.b64encode(text.encode()).decode()} for text in value.flat]
        value = np.array(wrapped, object).reshape(value.shape)
    return encode_data(value)
