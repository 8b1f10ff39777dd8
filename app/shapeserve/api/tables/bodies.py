"""Find the table in a request: a file as its body, or rows in its JSON."""

import io
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictInt
from python_multipart.multipart import parse_options_header

from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.native.schemas import Schema, SequenceRequest
from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.tasks.tables.formats import ARROW, BY_MAGIC, BY_MEDIA_TYPE, CSV, PARQUET, Format
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.records import from_records, from_split
from shapeserve.tasks.tables.table import Table
from shapeserve.wire import Body
from shapeserve.wire.limits import Limits

CSV_KEYS = ("delimiter", "decimal", "thousands", "encoding", "header", "quoting", "verbatim")
# For OpenAPI.
TABLE_CONTENT = {
    CSV: {"schema": {"type": "string"}},
    **{kind: {"schema": {"type": "string", "format": "binary"}} for kind in (PARQUET, ARROW)},
}

_FIELDS = ("records", "dataframe_records", "dataframe_split")
_FLAGS = {"true": True, "1": True, "present": True, "false": False, "0": False, "absent": False}
# After any byte order mark, in UTF-8 or UTF-16.
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,4096}\{[\s\0]{0,4096}\"")
_LIKE_CSV = re.compile(rb"[^{\[]{1,200}[,;\t]")


class TableRequest(Schema):
    records: Any = None
    """An object for each row, by column."""
    dataframe_records: Any = None
    """The same, as MLflow names it."""
    dataframe_split: Any = None
    """The names as `columns`, and a list for each row in `data`."""
    model: str | None = None
    version: str | StrictInt | None = None
    outputs: Annotated[list[str], Field(fail_fast=True)] | None = None
    sequence: SequenceRequest | None = None

    def table(self) -> Table:
        given = [field for field in _FIELDS if field in self.model_fields_set]
        if len(given) != 1:
            raise InvalidRequest(f"give one of {', '.join(map(repr, _FIELDS))}")
        read = from_split if given == ["dataframe_split"] else from_records
        return read(getattr(self, given[0]), given[0])


def has_table(document: Any) -> bool:
    """Also for a misspelt key, so that the right one is suggested."""
    if type(document) is not dict or "inputs" in document:
        return False
    return any(key.lower().startswith(("record", "dataframe")) for key in document)


def file_format(request: RequestContext, body: Body) -> Format | None:
    """JSON stays JSON, whatever type is stated for it."""
    if body.startswith(b'{"'):
        return None
    stated = BY_MEDIA_TYPE.get(request.header(b"content-type").partition(";")[0].strip().lower())
    if stated == "csv" and not _JSON_OBJECT.match(body):
        return "parquet" if body.startswith(b"PAR1") and body.endswith(b"PAR1") else "csv"
    found = next((format for magic, format in BY_MAGIC.items() if body.startswith(magic)), None)
    return found or (None if _JSON_OBJECT.match(body) else stated)


def with_csv_hint(
    error: InvalidRequest, body: Body, how: str = f"set the header Content-Type: {CSV}"
) -> InvalidRequest:
    if "not valid JSON" not in str(error) or "hint" in error.details or not _LIKE_CSV.match(body):
        return error
    return InvalidRequest(str(error), hint=f"for CSV, {how}")


def with_records_hint(error: InvalidRequest, document: Any) -> InvalidRequest:
    if type(document) is dict and "inputs" in document:
        return error
    return InvalidRequest(str(error), hint='rows of a table go in {"records": [...]}')


class TableFile(NamedTuple):
    format: Format
    body: Body
    options: ReadOptions

    @classmethod
    def of(
        cls, format: Format, request: RequestContext, body: Body, query: dict[str, list[str]]
    ) -> "TableFile":
        require_arrow("a table file")
        stated = parse_options_header(request.header(b"content-type"))[1]
        names = {b"charset": "encoding", b"header": "header"}
        given: dict[str, Any] = {
            name: stated[key].decode("latin-1") for key, name in names.items() if key in stated
        }
        given |= {key: query[key][-1] for key in CSV_KEYS if key in query}
        for key in given.keys() & {"header", "quoting", "verbatim"}:
            if given[key].lower() not in _FLAGS:
                raise InvalidRequest(f"{key} is true or false, got {quote(given[key])}")
            given[key] = _FLAGS[given[key].lower()]
        return cls(format, body, ReadOptions.of(**given))

    def tables(self, layout: Layout, limits: Limits) -> Iterable[Table]:
        """Call on a thread, since the first call imports pyarrow."""
        if self.format == "csv":
            from shapeserve.tasks.tables.csv.reading import read_csv

            if self.options.header is not False and not re.search(rb"[\r\n]|\A\Z", self.body):
                hint = "curl's -d drops line ends, so use --data-binary"
                raise InvalidRequest("the CSV body has only one line", hint=hint)
            return read_csv(io.BytesIO(self.body), layout, self.options)
        from shapeserve.tasks.tables.arrow_files import read_body

        return read_body(self.body, self.format, layout, limits.max_tensor_bytes)
