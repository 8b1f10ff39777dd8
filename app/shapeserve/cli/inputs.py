"""The data files that commands take, and the options for reading them."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from shapeserve.api.core.envelopes import read_envelope
from shapeserve.api.native.schemas import PredictRequest
from shapeserve.cli.options import LOCAL_LIMITS
from shapeserve.errors import InvalidRequest
from shapeserve.tasks.images.formats import SUFFIXES
from shapeserve.tasks.tables.formats import BY_SUFFIX, Format
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tensors.signature import Signature, Tensors
from shapeserve.wire.compression import GZIP_MAGIC, expand
from shapeserve.wire.json_tensors import decode_inputs
from shapeserve.wire.json_text import parse_json
from shapeserve.wire.numpy_files import NUMPY_MAGIC, decode_numpy

WRITTEN = (".csv", ".tsv", ".parquet", ".jsonl")
_TEXT, _CSV = "Text in a file of rows", "Reading CSV"


def option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


TextColumns = Annotated[
    list[str] | None, option(_TEXT, "The column for a text model. Twice for pairs.")
]
Truncate = Annotated[bool, option(_TEXT, "Cut texts that are too long.", "--truncate")]
PromptName = Annotated[str | None, option(_TEXT, "Which of its prompts to use.")]


@dataclass(frozen=True)
class CsvOptions:
    delimiter: Annotated[str | None, option(_CSV, "One character, or tab.")] = None
    decimal: Annotated[str | None, option(_CSV, "point or comma.")] = None
    thousands: Annotated[str | None, option(_CSV, "point, comma, space or '.")] = None
    encoding: Annotated[str | None, option(_CSV, "A code page, such as cp1252.")] = None
    header: Annotated[bool | None, option(_CSV, "Whether the file has one.")] = None
    quoting: Annotated[bool | None, option(_CSV, "Whether quotes enclose cells.")] = None
    verbatim: Annotated[
        bool, option(_CSV, "Take what looks like a mistake as it is.", "--verbatim")
    ] = False

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions.of(**self._given(), are_flags=True)

    @property
    def are_given(self) -> bool:
        return self.reading != ReadOptions(are_flags=True)

    def as_query(self) -> dict[str, Any]:
        return {name: value for name, value in self._given().items() if value is not None}

    def _given(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(CsvOptions)}


def holds_photos(input: Path) -> bool:
    return input.is_dir() or input.suffix.lower() in SUFFIXES


def format_of(input: Path, out: Path | None, *, has_row_options: bool) -> Format | None:
    """None for tensors. An input whose name says nothing is CSV if the other arguments say rows."""
    suffix = Path(input.name.lower().removesuffix(".gz")).suffix
    if suffix in BY_SUFFIX:
        return BY_SUFFIX[suffix]
    writes_rows = out is not None and out.suffix.lower() in WRITTEN
    if suffix not in (".json", ".npy", ".npz"):
        return "csv" if writes_rows or has_row_options else None
    hint = "give a .csv, .parquet or .jsonl file to score rows"
    if writes_rows:
        raise InvalidRequest(f"cannot write {str(out)!r}: a {suffix} file holds tensors", hint=hint)
    if has_row_options:
        raise InvalidRequest(f"an option is for rows, and a {suffix} file holds tensors", hint=hint)
    return None


def decode_tensors(body: bytes, signature: Signature) -> tuple[Tensors, list[str] | None]:
    """Accept a full request body, or only the value of its `inputs` field."""
    if body.startswith(GZIP_MAGIC):
        body = expand(body, "gzip", LOCAL_LIMITS)
    if body.startswith(NUMPY_MAGIC):
        return decode_numpy(body, signature, LOCAL_LIMITS), None
    document = parse_json(body, LOCAL_LIMITS)
    if type(document) is not dict or "inputs" not in document:
        document = {"inputs": document}
    request = read_envelope(PredictRequest, document)
    return decode_inputs(request.inputs, signature, LOCAL_LIMITS), request.outputs
