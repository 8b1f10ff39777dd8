"""Make a model from its file: open it, shape it, and decide whether it may be batched."""

from dataclasses import replace
from pathlib import Path

from shapeserve.errors import InvalidModel, InvalidSettings, ShapeMismatch, ShapeserveError
from shapeserve.files import stamp
from shapeserve.formats.model_file import ModelFile
from shapeserve.runtime.batching.padding import PaddingProbe, judge_padding, read_fills
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.runtime.samples import Sample
from shapeserve.serving.config.labels import read_labels
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.hooks import load_hooks
from shapeserve.serving.lifecycle.image_building import build_image
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.precision_building import with_precision
from shapeserve.serving.lifecycle.served_model import LoadedModel, Summary, WatchedFiles
from shapeserve.serving.lifecycle.text_building import build_text
from shapeserve.serving.sequences.building import build_state, first_step, without_state
from shapeserve.serving.state.schema import StoredResize
from shapeserve.tensors.resizing import resize_inputs


def context_of(spec: LoadSpec, server: Settings) -> Context:
    own = spec.settings
    threads, device = own.threads or server.threads, own.device or server.device
    return Context(threads, device, own.custom_op_libraries)


def open_program(
    file: ModelFile, context: Context, watched: WatchedFiles, save_in: Path | None = None
) -> Program:
    try:
        return Program.load(file, context, save_in)
    except InvalidModel:
        if save_in is None:
            raise
    finally:
        watched.update(file.reader.companions)
    return open_program(file, context, watched)  # the engine runs graphs that it cannot save


def build(
    program: Program,
    spec: LoadSpec,
    server: Settings,
    watched: WatchedFiles,
    previous: LoadedModel | None,
    save_text_in: Path | None = None,
) -> LoadedModel:
    """`previous` is of the same file, and `program` is then its program."""
    own = spec.settings
    program, notice = _shaped(program, spec)
    labels = read_labels(own, without_state(program.signature, own), watched)
    program = with_precision(program, spec, labels, watched)
    sample = program.find_sample()

    if not (server.batching if own.batching is None else own.batching):
        batching = Verdict(False, own.why_unbatched or "turned off in the settings")
    elif previous and previous.program.engine is program.engine and previous.batching.final:
        batching = previous.batching
    else:
        batching = program.judge_batching(sample)
    state = build_state(program, own, sample, batching.axes, watched)
    signature = state.signature if state else program.signature
    source = previous.hooks_source if previous else read_hooks(own, watched)
    hooks = (
        previous.hooks if previous else load_hooks(source, Path(own.hooks)) if own.hooks else None
    )
    padding, padding_verdict = _padding(program, own, batching, sample)
    if state:
        text, why_no_text = None, None
    elif previous and previous.program.engine is program.engine and batching is previous.batching:
        text, why_no_text = previous.text, previous.summary.why_no_text
    else:
        text, why_no_text = build_text(program, spec, batching, labels, watched, save_text_in)
    image, why_no_image = (None, None) if state else build_image(program, spec, labels, watched)
    summary = Summary(
        signature,
        labels,
        batching,
        padding_verdict,
        program.variant,
        str(program.engine.device),
        program.engine.provider,
        program.engine.cpu_operators,
        is_encrypted=program.origin.cipher is not None,
        has_hooks=hooks is not None,
        columns=own.layout(signature, program.origin.columns).declared,
        notice=notice,
        text=text.program.description if text else None,
        why_no_text=why_no_text,
        image=image,
        why_no_image=why_no_image,
        int8=program.int8.measured if program.int8 else None,
        state=state,
    )
    example = first_step(program, state, sample) if state else sample
    return LoadedModel(
        spec, watched, program, summary, batching, sample, example, padding, source, hooks, text
    )


def _shaped(program: Program, spec: LoadSpec) -> tuple[Program, str | None]:
    """A resize wins over ID.toml, and that over declared tensors. Also gives any notice."""
    own, exported, notice = spec.settings, program.origin.exported, None
    narrowed = own.declared.narrow_inputs(exported) if own.declared else exported
    if spec.resize:
        program, notice = _as_stored(program, spec.resize)
    else:
        try:
            specs = own.input_specs(narrowed)
            shapes = resize_inputs(narrowed, exported, specs) if specs else narrowed.shapes()
        except ShapeserveError as error:
            raise InvalidSettings(f"in the model's settings file: {error}") from error
        program = program.with_shapes(shapes, own.resize_options)
    if own.declared and program.signature.inputs == narrowed.inputs:
        program = replace(program, signature=own.declared.narrow_outputs(program.signature))
    return program, notice


def _as_stored(program: Program, resize: StoredResize) -> tuple[Program, str | None]:
    """A resize that was accepted once goes on loading, even if it would now be refused."""
    shapes, options = resize.input_shapes(), resize.options
    try:
        return program.with_shapes(shapes, options), None
    except ShapeMismatch as refusal:
        notice = f"the stored resize is served, but it would now be refused: {refusal}"
    try:
        return program.with_shapes(shapes, replace(options, force=True)), notice
    except ShapeMismatch:
        return program.with_shapes(shapes, ResizeOptions(force=True, row_by_row=True)), notice


def read_hooks(own: ModelSettings, watched: WatchedFiles) -> bytes:
    if own.hooks is None:
        return b""
    path = Path(own.hooks)
    watched[path] = stamp(path)
    if watched[path] is None:
        raise InvalidSettings(f"cannot read the hooks file {path.name!r}: No such file")
    return path.read_bytes()


def _padding(
    program: Program, own: ModelSettings, batching: Verdict, sample: Sample
) -> tuple[PaddingProbe | None, Verdict | None]:
    pads = {name: (t.pad.axis, t.pad.value) for name, t in own.inputs.items() if t.pad}
    if not (fills := read_fills(program.signature, pads)):
        return None, None
    if not batching.enabled:
        return None, Verdict(False, "the model is not batched")
    if batching.axes:
        return None, Verdict(False, "padding needs the batch on axis 0 of every input and output")
    return judge_padding(program.engine, program.signature, sample, fills)
