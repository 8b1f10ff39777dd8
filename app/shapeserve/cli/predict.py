"""`shapeserve predict`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shapeserve.api.tables.bodies import with_csv_hint
from shapeserve.cli.inputs import (
    WRITTEN,
    CsvOptions,
    PromptName,
    TextColumns,
    Truncate,
    decode_tensors,
    format_of,
    holds_photos,
    option,
)
from shapeserve.cli.options import (
    ModelOptions,
    check_output,
    read_file,
    with_options,
)
from shapeserve.errors import InvalidRequest
from shapeserve.files import write_output
from shapeserve.tasks.images.preprocessing import MAX_PIXELS
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.wire.json_reply import dumps, encode_outputs
from shapeserve.wire.numpy_files import write_npz

_ROWS, _PHOTOS = "Scoring a file of rows", "Scoring photos"


@with_options(ModelOptions, CsvOptions)
def predict(
    options: ModelOptions,
    csv: CsvOptions,
    input: Annotated[
        Path,
        typer.Argument(
            help="Tensors as JSON, .npy or .npz, rows as .csv, .parquet or .jsonl, or a photo or "
            "a folder of them; - is standard input."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="JSON or .npz; for rows, .csv, .parquet or .jsonl."),
    ] = None,
    output: Annotated[
        list[str] | None, typer.Option(help="Give only this output. May be repeated.")
    ] = None,
    keep: Annotated[
        list[str] | None, option(_ROWS, "Copy this column through. May be repeated.")
    ] = None,
    errors: Annotated[Path | None, option(_ROWS, "Write bad rows here, and go on.")] = None,
    batch_size: Annotated[int | None, option(_ROWS, "The most rows in a run.", min=1)] = None,
    text: TextColumns = None,
    truncate: Truncate = False,
    prompt_name: PromptName = None,
    top: Annotated[int | None, option(_PHOTOS, "How many labels to give for each.", min=1)] = None,
    max_image_pixels: Annotated[int | None, option(_PHOTOS, "The most in one.", min=1)] = None,
) -> None:
    """Run a model with no server: once on tensors, on every row of a file, or on photos."""
    has_row_options = any((keep, errors, batch_size, text, csv.are_given))
    if (truncate or prompt_name) and not text:
        raise InvalidRequest("--truncate and --prompt-name need --text")
    if holds_photos(input):
        if keep or batch_size or text or csv.are_given:
            raise InvalidRequest("an option is for a file of rows, and not for photos")
        _predict_photos(options, input, out, errors, output, top, max_image_pixels or MAX_PIXELS)
        return
    if top or max_image_pixels:
        raise InvalidRequest("--top and --max-image-pixels are for photos")
    if (format := format_of(input, out, has_row_options=has_row_options)) is None:
        _predict_once(options, input, out, output)
        return
    if text and (output or batch_size):
        raise InvalidRequest("--output and --batch-size do not go with --text")
    targets = [(path, check_output(path, WRITTEN)) if path else None for path in (out, errors)]
    _require_distinct(input, out, errors)
    require_arrow("scoring a file")
    from shapeserve.cli.scorers import OpenModel
    from shapeserve.cli.scoring import score
    from shapeserve.tasks.offline.reading import read_tables

    model = OpenModel.of(options)
    scorer, layout = (
        model.for_text(text, prompt_name, truncate=truncate)
        if text
        else model.for_tables(output, batch_size)
    )
    score(read_tables(input, format, layout, keep or (), csv.reading), scorer, keep or (), *targets)


def _predict_photos(
    options: ModelOptions,
    input: Path,
    out: Path | None,
    errors: Path | None,
    outputs: list[str] | None,
    top: int | None,
    max_pixels: int,
) -> None:
    targets = [(path, check_output(path, WRITTEN)) if path else None for path in (out, errors)]
    _require_distinct(out, errors)
    require_arrow("scoring photos")
    from shapeserve.cli.scorers import OpenModel
    from shapeserve.cli.scoring import score
    from shapeserve.tasks.offline.photo_folder import FILE, PhotoFolder

    photos = PhotoFolder(input)
    scorer = OpenModel.of(options).for_photos(outputs, top, max_pixels)
    if photos.other_files:
        print(
            f"note: links to folders, and files that are no photos: {photos.other_files:,}",
            file=sys.stderr,
        )
    score(((table, 1.0) for table in [photos]), scorer, [FILE], *targets)


def _require_distinct(*paths: Path | None) -> None:
    seen = set()
    for path in filter(None, paths):
        if (real := os.path.realpath(path)) in seen:
            raise InvalidRequest(f"cannot write {str(path)!r}: the command names that file twice")
        seen.add(real)


def _predict_once(
    options: ModelOptions, input: Path, out: Path | None, wanted: Sequence[str] | None
) -> None:
    format = ".json" if out is None else check_output(out, [".json", ".npz"])
    body = read_file(input)
    program = options.resize(options.load())
    signature = program.signature
    try:
        feeds, outputs = decode_tensors(body, signature)
    except InvalidRequest as error:
        raise with_csv_hint(error, body, "name the file .csv, or add --header") from None
    signature.check(feeds)
    results = program.run(feeds, signature.select_outputs(wanted or outputs))
    if format == ".npz":
        content = write_npz(results)
    else:
        reply = {"model": options.file.stem, "outputs": encode_outputs(results, signature)}
        content = dumps(reply) + b"\n"
    if out is None:
        typer.echo(content, nl=False)
    else:
        write_output(out, content)
