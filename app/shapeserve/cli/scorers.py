"""Open a model for scoring a file, with the settings that `serve` would find beside it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from shapeserve.cli.options import ModelOptions
from shapeserve.errors import InvalidRequest
from shapeserve.files import stamp
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import BufferReader
from shapeserve.formats.writing import to_bytes
from shapeserve.runtime.batching.axes import describe_axes
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program
from shapeserve.serving.config.labels import read_labels
from shapeserve.serving.config.model_settings import ModelSettings, read_settings
from shapeserve.serving.lifecycle.image_building import build_image
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.precision_building import with_precision
from shapeserve.serving.lifecycle.served_model import WatchedFiles
from shapeserve.serving.lifecycle.text_building import build_text
from shapeserve.serving.sources.filesystem import own_folders
from shapeserve.serving.sources.source import UserFile
from shapeserve.tasks.images.files import NEEDS_DESCRIPTION, find_image_files
from shapeserve.tasks.offline.scorer import Scorer
from shapeserve.tasks.offline.table_scorer import TableScorer
from shapeserve.tasks.offline.text_scorer import TextScorer
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.text.description import IDS
from shapeserve.tasks.text.files import find_text_files
from shapeserve.tasks.text.model import TextModel

_BATCH_SIZE = 1024  # more gains nothing, and a wide encoder's output grows with it


@dataclass(frozen=True)
class OpenModel:
    """It runs on one thread by default, since a job gives each core rows of its own."""

    spec: LoadSpec
    program: Program
    labels: dict[str, tuple[str, ...]]
    batching: Verdict

    @classmethod
    def of(
        cls, options: ModelOptions, *, threads: int = 1, precision: str | None = None
    ) -> "OpenModel":
        program, own = options.load(threads=threads), _settings_beside(options)
        if not options.shape and (specs := own.input_specs(program.signature)):
            program = program.resized(specs, own.resize_options)
        own = own.model_copy(update={"precision": precision}) if precision else own
        return cls._with(options.resize(program), options, own)

    @classmethod
    def of_graph(cls, model: onnx.ModelProto, options: ModelOptions) -> "OpenModel":
        """An export of that model, with the files that lie beside it."""
        libraries = [*map(str, options.custom_op_library or ())]
        file = ModelFile(BufferReader(to_bytes(model, None)), ())
        program = Program.load(file, Context(1, custom_op_libraries=libraries))
        own = _settings_beside(options).model_copy(update={"precision": "float32"})
        return cls._with(program, options, own)

    @classmethod
    def _with(cls, program: Program, options: ModelOptions, own: ModelSettings) -> "OpenModel":
        folders = own_folders(options.file.absolute().parent)
        spec = LoadSpec(
            UserFile(options.file, None),
            settings=own,
            text_files=find_text_files(folders),
            image_files=find_image_files(folders),
        )
        labels = read_labels(own, program.signature, {})
        program = with_precision(program, spec, labels, WatchedFiles())
        if own.batching is False:
            return cls(spec, program, labels, Verdict(False, "turned off in the settings"))
        return cls(spec, program, labels, program.judge_batching(program.find_sample()))

    def for_tables(
        self, outputs: Sequence[str] | None, batch_size: int | None
    ) -> tuple[TableScorer, Layout]:
        signature = self.program.signature
        layout = self.spec.settings.layout(signature, self.program.origin.columns)
        layout.require_rows()
        if self.may_take_text and not layout.declared:
            layout.name_them = "for a text model, name its column with --text"
        names, labels = signature.select_outputs(outputs), signature.labels(self.labels)
        batch_size = self._rows_a_run(names, batch_size)
        return TableScorer(self.program, layout, names, labels, batch_size), layout

    def _rows_a_run(self, outputs: Sequence[str], given: int | None) -> int:
        """A table's rows go along axis 0, so a batch on another axis is of no use to it."""
        inputs, verdict = self.program.signature.inputs, self.batching
        axes = {name: at for name, at in verdict.axes.items() if name in inputs or name in outputs}
        why = f"the batch is on {describe_axes(axes)}" if axes else verdict.reason
        if axes and inputs.keys().isdisjoint(axes):
            if (given or 1) > 1:
                raise InvalidRequest(
                    f"the rows of a table cannot share a run, since {why}",
                    hint="leave out --batch-size, or ask for the other outputs only",
                )
            if given is None:
                print(f"note: each row runs alone: {why}", file=sys.stderr)
        elif given is None and (axes or not verdict.enabled):
            print(f"note: each row runs alone, unless you set --batch-size: {why}", file=sys.stderr)
        return given or (_BATCH_SIZE if verdict.enabled and not axes else 1)

    def for_text(
        self, columns: Sequence[str], prompt_name: str | None, *, truncate: bool
    ) -> tuple[TextScorer, Layout]:
        scorer = TextScorer(self.text_model(), columns, prompt_name, truncate=truncate)
        return scorer, scorer.layout

    @property
    def photo_labels(self) -> Sequence[str] | None:
        described, _ = build_image(self.program, self.spec, self.labels, WatchedFiles())
        return described.classifier.labels if described and described.classifier else None

    @property
    def may_take_text(self) -> bool:
        return bool(self.spec.text_files) and IDS in self.program.signature.inputs

    def text_model(self) -> TextModel:
        model, why = build_text(
            self.program, self.spec, self.batching, self.labels, WatchedFiles(), None
        )
        if model is None:
            needs = f"that needs an input {IDS!r}, and tokenizer.json and config.json beside it"
            raise InvalidRequest(f"the model takes no --text: {why or needs}")
        return model

    def for_photos(self, outputs: Sequence[str] | None, top: int | None, max_pixels: int) -> Scorer:
        described, why = build_image(self.program, self.spec, self.labels, WatchedFiles())
        if described is None:
            raise InvalidRequest(f"the model takes no photos: {why or NEEDS_DESCRIPTION}")
        from shapeserve.tasks.offline.photo_scorer import PhotoScorer

        return PhotoScorer(self.program, described, outputs, self.labels, top, max_pixels)


def _settings_beside(options: ModelOptions) -> ModelSettings:
    """Its hooks and operator libraries are never loaded from here."""
    file = options.file.absolute()
    folder = own_folders(file.parent)[-1]
    places = [file.with_suffix(".toml")]
    if file.stem == "model":
        places += [folder.parent / f"{folder.name}.toml", folder / f"{folder.name}.toml"]
    return next((read_settings(path) for path in places if stamp(path)), ModelSettings())
