"""Options that the commands share, and flags generated from pydantic models."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from shapeserve.cli.logs import start_logging
from shapeserve.errors import InvalidRequest, InvalidSpec, listing, quote
from shapeserve.formats.encrypted import read_keys
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import FileReader
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.sources.filesystem import Folder
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.sources.remote.address import Address, path_or_address
from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.spec import InputSpec
from shapeserve.wire.limits import Limits

log = logging.getLogger(__name__)

Command = Callable[..., None]

# Local files are trusted, so these limits only catch a mistyped size.
LOCAL_LIMITS = Limits(
    max_body_bytes=1 << 40, max_tensor_bytes=1 << 34, max_json_depth=64, max_json_lists=1 << 30
)
_DIM = re.compile(r"(?P<size>\d+)|-1|\?|(?P<low>\d*)(?:\.\.|~)(?P<high>\d*|-1)", re.ASCII)
# Suffixes that imply no format, as in /dev/stdout and model.v2.
_NEUTRAL = {
    ".json": re.compile(r"(\.(out|txt|v?\d+))?"),
    ".csv": re.compile(r"(\.(out|txt|v?\d+))?"),
    ".onnx": re.compile(r"(\.(out|bin|enc|model|v?\d+))?"),
}


_DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".npy", ".npz", ".jpg", ".jpeg", ".png")


def _model_argument(context: typer.Context, given: str) -> Path:
    return model_file(given, context.params.get("key_file") or ())


def model_file(given: str, key_files: Sequence[str | Path]) -> Path:
    """Resolve a folder or a URL to the single model that `serve` would find there."""
    if isinstance(path := path_or_address(given), Address):
        return _downloaded(path, key_files)
    if path.suffix == ".toml":
        hint = "name a model's file; only a server runs a pipeline"
        raise InvalidRequest(f"{str(path)!r} is a settings file", hint=hint)
    if path.suffix.lower() in _DATA_SUFFIXES:
        raise InvalidRequest(
            f"{str(path)!r} is not a model", hint="name the model first, then the data"
        )
    if not path.is_dir():
        return path
    found = Folder(path, None).scan(patient=False).values()
    if problem := next((m.unreadable for m in found if m.is_model and m.unreadable), None):
        raise InvalidRequest(problem)
    newest = {model.versions[-1][1].path for model in found if model.versions}
    if len(newest) == 1:
        return newest.pop()
    files = newest or path.absolute().glob("*/*.onnx")
    names = sorted(str(file.relative_to(path.absolute())) for file in files)
    hint = f"name one of its files: {listing(names)}" if names else "it has no model file"
    raise InvalidRequest(f"{str(path)!r} is a folder", hint=hint)


def _downloaded(address: Address, key_files: Sequence[str | Path]) -> Path:
    start_logging("info", "text")
    # A key in a pipe can be read only once, and the load needs it more.
    keys = tuple(Path(file) for file in key_files if os.path.isfile(file))
    settings = Settings(path=address, name=None, **({"key_file": keys} if keys else {}))
    source = open_source(settings, wait=True)
    found = source.scan(patient=False)
    for notice in source.notices(found):
        log.warning("%s", notice)
    if problem := next(filter(None, (m.error or m.unreadable for m in found.values())), None):
        raise InvalidRequest(problem)
    newest = {model.versions[-1][1].path: id for id, model in found.items() if model.versions}
    if len(newest) != 1:
        hint = f"name the file of one: {listing(newest.values())}" if newest else None
        raise InvalidRequest(f"{address} has {len(newest)} models", hint=hint)
    return next(iter(newest))


ModelPath = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="The model file, or a folder or URL with one model.",
        parser=str,  # `Path` would drop a slash of a URL
        callback=_model_argument,
    ),
]
KeyFiles = Annotated[
    list[Path] | None,
    typer.Option("--key-file", envvar="SHAPESERVE_KEY_FILE", help="A key for an encrypted model."),
]


@dataclass(frozen=True)
class ModelOptions:
    """Which model a command opens, and how to resize it. Each field is a command-line option."""

    file: ModelPath
    shape: Annotated[
        list[str] | None,
        typer.Option(help="An input's shape, such as x=1..8,3,224,224. May be repeated."),
    ] = None
    force: Annotated[
        bool,
        typer.Option("--force", help="With --shape, accept a constant that may be a folded size."),
    ] = False
    row_by_row: Annotated[
        bool | None, typer.Option(help="With --shape, whether an axis 0 of one is a batch of rows.")
    ] = None
    key_file: KeyFiles = None
    entry: Annotated[str | None, typer.Option(help="Which operator of a description file.")] = None
    custom_op_library: Annotated[
        list[Path] | None, typer.Option(help="A shared library with operators. May be repeated.")
    ] = None

    def load(self, *, for_training: bool = False, threads: int | None = None) -> Program:
        keys = read_keys(self.key_file or ())
        file = ModelFile(FileReader(self.file), keys, entry=self.entry, for_training=for_training)
        libraries = [*map(str, self.custom_op_library or ())]
        return Program.load(file, Context(threads, custom_op_libraries=libraries))

    def resize(self, program: Program) -> Program:
        options = ResizeOptions(self.force, self.row_by_row)
        return program.resized(specs, options) if (specs := self.input_specs()) else program

    def input_specs(self) -> list[InputSpec]:
        """Parse `--shape`. The name may be left out if the model has one input."""
        specs = []
        for text in (part for given in self.shape or () for part in given.split(";")):
            name, _, dims = text.rpartition("=" if "=" in text else ":")
            words = [word.strip() for word in dims.strip(" []()").split(",") if word.strip()]
            specs.append(InputSpec(Shape(map(_parse_dim, words)), name=name.strip() or None))
        return specs


def _parse_dim(word: str) -> Dim:
    if (dim := _DIM.fullmatch(word)) is None:
        raise InvalidSpec(f"{quote(word)} is not a dim", hint="write 3, -1, 1..8, 1~8 or 224..")
    if dim["size"]:
        return Dim.fixed(int(dim["size"]))
    return Dim(int(dim["low"] or 0), None if dim["high"] in (None, "", "-1") else int(dim["high"]))


def read_file(path: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {str(path)!r}: {error.strerror}") from error


def check_output(path: Path, formats: Sequence[str]) -> str:
    """Check `-o` before any work. Return the suffix to write, which defaults to the first."""
    if os.path.isdir(path):
        raise InvalidRequest(f"cannot write {str(path)!r}: Is a directory")
    is_device = os.path.exists(path) and not path.is_file()
    if not os.access(path if is_device else Path(os.path.realpath(path)).parent, os.W_OK):
        raise InvalidRequest(f"cannot write {str(path)!r}: its folder is missing or read-only")
    named = path.with_suffix("") if path.suffix.lower() == ".tmp" else path
    suffix = named.suffix.lower()
    if suffix in formats:
        return suffix
    if _NEUTRAL[formats[0]].fullmatch(suffix):
        return formats[0]
    raise InvalidRequest(
        f"cannot write {str(path)!r}: this command writes no {suffix} files",
        hint=f"end the name with {' or '.join(formats)}",
    )


def with_options(*kinds: type) -> Callable[[Command], Command]:
    """Expose the command's first parameters, which are these dataclasses, field by field."""
    shared = [inspect.signature(kind).parameters for kind in kinds]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> None:
            values = ({name: given.pop(name) for name in names} for names in shared)
            command(*[kind(**own) for kind, own in zip(kinds, values, strict=True)], **given)

        fields = [field for each in shared for field in each.values()]
        required = [field for field in fields if field.default is field.empty]
        own = [*inspect.signature(command).parameters.values()][len(kinds) :]
        return _with_parameters(call, [*required, *own, *(f for f in fields if f not in required)])

    return decorate


def with_flags(
    fields: Mapping[str, FieldInfo], panels: Mapping[str, str]
) -> Callable[[Command], Command]:
    """Add a flag for each pydantic field. The command receives only the flags that were given.

    `panels` maps the first field of each section of `--help` to that section's title.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> None:
            command(**{k: v for k, v in given.items() if k not in fields or v not in (None, [])})

        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        return _with_parameters(call, [*own, *_flags(fields, panels)])

    return decorate


def _with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Typer builds a command's options from its signature and annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _flags(
    fields: Mapping[str, FieldInfo], panels: Mapping[str, str]
) -> Iterator[inspect.Parameter]:
    panel = "Options"
    for name, field in fields.items():
        panel = panels.get(name, panel)
        default = False if field.default in (None, ()) else str(field.default)
        info = (
            typer.Argument(help=field.description, show_default=False, metavar=name.upper())
            if field.is_required()
            else typer.Option(help=field.description, show_default=default, rich_help_panel=panel)
        )
        annotation = Annotated[_flag_type(field.annotation) | None, info]  # type: ignore[valid-type]
        kind = inspect.Parameter.KEYWORD_ONLY
        yield inspect.Parameter(name, kind, default=None, annotation=annotation)


def _flag_type(kind: Any) -> Any:
    """The simplest type that Typer can parse. The pydantic model validates the value."""
    if Address in get_args(kind):
        return str
    if any(get_origin(option) is tuple for option in (kind, *get_args(kind))):
        return list[str]
    while get_origin(kind) is not None:
        kind = get_args(kind)[0]
    return kind if kind in (bool, int, float, Path) else str
