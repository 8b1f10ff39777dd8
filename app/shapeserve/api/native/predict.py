"""`POST /predict`: tensors as JSON, `.npy` or `.npz`, or a table."""

from typing import Any

from shapeserve.api.core.cpu_budget import LARGE_BYTES
from shapeserve.api.core.envelopes import read_envelope, read_query
from shapeserve.api.core.handler import Call, OwnTemplate, Processor
from shapeserve.api.core.replies import Reply, json_reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.sequence_options import SEQUENCE_KEYS, sequence_in_query, sequence_options
from shapeserve.api.native.schemas import PredictRequest
from shapeserve.api.tables.bodies import (
    CSV_KEYS,
    TableFile,
    TableRequest,
    file_format,
    has_table,
    with_csv_hint,
    with_records_hint,
)
from shapeserve.api.tables.rows import Rows, accepted_format, layout_of
from shapeserve.errors import InvalidRequest
from shapeserve.serving.lifecycle.served_model import ServedModel
from shapeserve.serving.servable import Servable
from shapeserve.tasks.tables.feeds import all_rows
from shapeserve.tasks.tables.records import are_columns, from_columns
from shapeserve.tasks.tables.table import Table
from shapeserve.tensors.signature import Signature, Tensors
from shapeserve.wire import Body
from shapeserve.wire.json_reply import encode_outputs
from shapeserve.wire.json_tensors import decode_inputs
from shapeserve.wire.json_text import parse_json
from shapeserve.wire.numpy_files import NUMPY_MAGIC, decode_numpy, expanded_size, write_npz

NPZ = "application/x-npz"
QUERY_KEYS = ("model", "version", "outputs")


class NativeCall(Call):
    """Run a model. The body is tensors or a table; `model` is optional if one is loaded."""

    is_repeatable = True
    _rows: Rows | None = None  # if a table comes or goes

    def __init__(
        self, request: RequestContext, body: Body, model: str | None, version: str | None
    ) -> None:
        super().__init__(request, body, model, version)
        self._wants_npz = wants_npz(request)
        self._inputs: Any = body
        format = None if body.startswith(NUMPY_MAGIC) else file_format(request, body)
        keys = (*QUERY_KEYS, *SEQUENCE_KEYS, *(CSV_KEYS if format else ()))
        if query := read_query(request.target.query, keys):
            self.choose(query.get("model", ()), query.get("version", ()))
            self.outputs, self.sequence = query.get("outputs"), sequence_in_query(query)
        table: Table | TableFile | None = None
        if format:
            table, self._inputs = TableFile.of(format, request, body, query), None
        elif not body.startswith(NUMPY_MAGIC):
            table = self._read_json(body)
        accepted = None if self._wants_npz else accepted_format(request.headers.get(b"accept", b""))
        if table is not None or accepted:
            self._rows, self.is_repeatable = Rows(request, table, accepted), False

    def _read_json(self, body: Body) -> Table | None:
        try:
            document = parse_json(body, self._limits)
        except InvalidRequest as error:
            raise with_csv_hint(error, body) from error.__cause__
        envelope: PredictRequest | TableRequest
        if has_table(document):
            envelope = read_envelope(TableRequest, document)
            table, self._inputs = envelope.table(), None
        else:
            try:
                envelope = read_envelope(PredictRequest, document)
            except InvalidRequest as error:
                raise with_records_hint(error, document) from None
            table, self._inputs = None, envelope.inputs
        self.choose([envelope.model], [envelope.version])
        self.outputs = envelope.outputs or self.outputs
        if given := envelope.sequence:
            if self.sequence is not None:
                raise InvalidRequest("the sequence is given both in the query and in the body")
            self.sequence = sequence_options(given.id, given.start, given.end)
        return table

    def processor(self, servable: Servable) -> Processor | None:
        return self._rows.processor(servable) if self._rows else None

    def template(self, body: Body, servable: Servable) -> OwnTemplate | None:
        return self._rows.template(body, servable) if self._rows and not self._wants_npz else None

    def decoding_cost(self, servable: Servable, size: int) -> int:
        if isinstance(self._inputs, Body) and size <= LARGE_BYTES:
            size = expanded_size(self._inputs)
        return super().decoding_cost(servable, size)

    def decode(self, servable: Servable) -> Tensors | TableFile:
        if self._rows and self._rows.has_table:
            return self._rows.decode(servable)
        inputs, self._inputs = self._inputs, None  # the parsed body is larger than its arrays
        if isinstance(inputs, Body):
            return decode_numpy(inputs, self._signature(servable), self._limits)
        if are_columns(inputs, layout := layout_of(servable)):
            self.is_repeatable = False
            return all_rows([from_columns(inputs)], layout, self._limits).tensors
        if isinstance(inputs, str) and (hint := _text_route_hint(servable)):
            raise InvalidRequest("/predict takes tensors", hint=hint)
        return decode_inputs(inputs, self._signature(servable), self._limits)

    def _signature(self, servable: Servable) -> Signature:
        return servable.signature

    def encode(self, servable: Servable, results: Tensors) -> Reply:
        if self._rows and not self._wants_npz:
            return self._rows.encode(servable, results)
        return npz_reply(results) if self._wants_npz else outputs_reply(servable, results)


def _text_route_hint(servable: Servable) -> str | None:
    text = servable.summary.text if isinstance(servable, ServedModel) else None
    return f"send text to the model's /{text.task} route, or see /docs" if text else None


def wants_npz(request: RequestContext) -> bool:
    return b"npz" in request.headers.get(b"accept", b"")


def npz_reply(results: Tensors) -> Reply:
    return Reply(write_npz(results), ((b"content-type", NPZ.encode()),))


def outputs_reply(servable: Servable, results: Tensors) -> Reply:
    outputs = encode_outputs(results, servable.signature)
    return json_reply({"model": servable.id, "version": servable.version, "outputs": outputs})
