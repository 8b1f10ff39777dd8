"""Check a model's `[state]` against its graph, and hide those tensors from its callers."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from shapeserve.errors import InferenceFailed, InvalidSettings, ShapeserveError, quote, suggest
from shapeserve.files import Stamp, stamp
from shapeserve.runtime.program import Program
from shapeserve.runtime.samples import Sample, find_sample, time_limit
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.config.state_settings import Control, DeclaredState, StateSettings
from shapeserve.serving.sequences.initial_shapes import initial_sizes
from shapeserve.serving.sequences.state import HiddenInput, Size, StateLayout, StateTensor
from shapeserve.tensors.convert import MAX_TENSOR_BYTES
from shapeserve.tensors.dtypes import STRING
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.wire.binary import decode_block

_SECONDS = 20.0


def build_state(
    program: Program,
    own: ModelSettings,
    sample: Sample,
    batch_axes: Mapping[str, int],
    watched: dict[Path, Stamp],
) -> StateLayout | None:
    if not own.is_stateful:
        return None
    with _blaming_the_settings():
        return _layout(program, own, sample, batch_axes, watched)


def without_state(whole: Signature, own: ModelSettings) -> Signature:
    """The signature that callers see."""
    if not own.is_stateful:
        return whole
    with _blaming_the_settings():
        states = _by_input(own.state, whole)
        hidden = {*states, *(whole.input(control.input).name for control in own.controls or ())}
        fed_back = {s.output for s in states.values() if not s.returned}
        if fed_back == whole.outputs.keys():
            raise InvalidSettings(
                "every output is state, so callers would get nothing",
                hint='to return one, write it as { output = "NAME", returned = true }',
            )
    return Signature(
        [spec for spec in whole.inputs.values() if spec.name not in hidden],
        [spec for spec in whole.outputs.values() if spec.name not in fed_back],
    )


@contextmanager
def _blaming_the_settings() -> Iterator[None]:
    try:
        yield
    except ShapeserveError as error:
        raise InvalidSettings(f"in the model's settings file: {error}") from error


def first_step(program: Program, layout: StateLayout, sample: Sample) -> Sample:
    """Inputs that start a sequence. A decoder's mask, for one, must fit its empty cache."""
    whole, origin = program.signature, program.origin
    fixed = {tensor.name: _fixed_sizes(tensor, whole) for tensor in layout.tensors}
    if any(0 in (shape.sizes or ()) for shape in fixed.values()):
        specs = whole.with_shapes(fixed).main_inputs
        sample = find_sample(program.engine, origin.tracer, specs, origin.columns)
    given = layout.signature.inputs
    sample = replace(
        sample,
        shapes={name: shape for name, shape in sample.shapes.items() if name in given},
        fillers={name: filler for name, filler in sample.fillers.items() if name in given},
    )
    try:
        with time_limit(_SECONDS) as control:
            program.execute(layout.first_feeds(sample.small_feeds()), [*whole.outputs], control)
    except ShapeserveError as error:
        return replace(sample, failure=InferenceFailed(str(error)))
    return replace(sample, failure=None)


def _fixed_sizes(tensor: StateTensor, whole: Signature) -> Shape:
    dims = whole.inputs[tensor.name].shape.dims or (None,) * len(tensor.sizes)
    return Shape(s if isinstance(s, int) else d for s, d in zip(tensor.sizes, dims, strict=True))


def _layout(
    program: Program,
    own: ModelSettings,
    sample: Sample,
    batch_axes: Mapping[str, int],
    watched: dict[Path, Stamp],
) -> StateLayout:
    whole, controls = program.signature, own.controls or ()
    states = _by_input(own.state, whole)
    signature = without_state(whole, own)
    given = [spec for spec in signature.main_inputs if spec.kind == "tensor"]
    ranked = (spec.name for spec in given if spec.shape.rank != 0)
    batch: Size = next(((name, batch_axes.get(name, 0)) for name in ranked), 1)
    named = {name: places[0] for name, places in signature.named_dims().items()}
    for name, state in states.items():
        _check_stated_shape(whole.inputs[name], state.shape)
    made = {
        n: s for n, s in states.items() if not (whole.inputs[n].has_default and s.shape is None)
    }
    found = initial_sizes(program, sample, made, given, batch)
    tensors = []
    for name, state in states.items():
        spec = whole.inputs[name]
        sizes = found.get(name, spec.shape.sizes or ())
        initial = _initial(spec, state, sizes, watched) if name in made else None
        tensors.append(StateTensor(name, spec.dtype, sizes, state.output, initial))
    told = tuple((_control_input(whole.inputs[c.input], c, named, batch), c) for c in controls)
    return StateLayout(signature, whole, tuple(tensors), told)


def _by_input(listed: dict[str, StateSettings], whole: Signature) -> dict[str, StateSettings]:
    states = {}
    for pattern, state in listed.items():
        for name, output in _matches(pattern, state.output, whole):
            if name in states:
                raise InvalidSettings(f"[state] names the input {name!r} twice")
            _check_pair(whole.input(name), whole.output(output))
            states[name] = state.model_copy(update={"output": output})
    return states


def _matches(pattern: str, output: str, whole: Signature) -> list[tuple[str, str]]:
    if pattern in whole.inputs:
        return [(pattern, output)]
    if pattern.count("*") != output.count("*"):
        raise InvalidSettings(f"[state]: {quote(pattern)} and {quote(output)} need as many *")
    expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))))
    first, *rest = output.split("*")
    pairs = [
        (name, first + "".join(a + b for a, b in zip(found.groups(), rest, strict=True)))
        for name in whole.inputs
        if (found := expression.fullmatch(name))
    ]
    if not pairs:
        hint = suggest(pattern, whole.inputs, "inputs")
        hint = "the input goes on the left" if pattern in whole.outputs else hint
        raise InvalidSettings(f"[state]: no input matches {quote(pattern)}", hint=hint)
    return pairs


def _check_pair(taken: TensorSpec, made: TensorSpec) -> None:
    are_tensors = taken.kind == made.kind == "tensor" and not made.optional
    fits = taken.dtype == made.dtype and Shape(taken.shape.sizes).is_compatible_with(
        made.shape.sizes
    )
    if not (are_tensors and fits):
        raise InvalidSettings(f"[state]: the output {made} cannot be fed back as the input {taken}")


def _check_stated_shape(spec: TensorSpec, shape: list[int] | None) -> None:
    if shape is None:
        return
    if not spec.shape.is_compatible_with(shape):
        raise InvalidSettings(f"the state {spec.name!r} is {spec.shape}, so it cannot be {shape}")
    if abs(math.prod(shape)) * spec.dtype.element_bytes > MAX_TENSOR_BYTES:
        raise InvalidSettings(f"the state {spec.name!r} would be over {MAX_TENSOR_BYTES} bytes")


def _initial(
    spec: TensorSpec, state: StateSettings, sizes: tuple[Size, ...], watched: dict[Path, Stamp]
) -> object:
    if not (isinstance(state, DeclaredState) and state.file):
        return "" if spec.dtype is STRING else 0
    watched[state.file] = stamp(state.file)
    if watched[state.file] is None:
        raise InvalidSettings(f"there is no initial state file {quote(state.file.name)}")
    row = tuple(size if isinstance(size, int) else 1 for size in sizes)
    return decode_block(memoryview(state.file.read_bytes()), row, spec.dtype, spec.name).copy()


def _control_input(
    spec: TensorSpec, control: Control, named: Mapping[str, Size], batch: Size
) -> HiddenInput:
    """It has one element for each row."""
    kinds = ("int", "string") if control.kind == "id" else ("bool", "int", "float")
    sizes = (-1, 1) if spec.shape.sizes is None else spec.shape.sizes
    if spec.kind != "tensor" or spec.dtype.kind not in kinds or max(sizes, default=1) > 1:
        raise InvalidSettings(
            f"the input {spec} cannot be the control for a sequence's {control.kind}"
        )
    rows = named.get(spec.shape.dims[0].name or "", batch) if spec.shape.dims else batch
    each = [rows if axis == 0 and size < 0 else 1 for axis, size in enumerate(sizes)]
    return HiddenInput(spec.name, spec.dtype, tuple(each))
