"""Read a ModelConfig's `ensemble_scheduling` and `sequence_batching`. A mistake is a ValueError."""

from pathlib import Path
from typing import Literal

from shapeserve.errors import quote
from shapeserve.files import inner_path
from shapeserve.protos import Message
from shapeserve.serving.config.state_settings import Control, DeclaredState
from shapeserve.serving.config.step_settings import MAX_STEPS, StepSettings
from shapeserve.serving.sources.triton.config import Sequences

_KINDS: tuple[Literal["start", "ready", "end", "id"], ...] = ("start", "ready", "end", "id")


def read_steps(config: Message) -> tuple[StepSettings, ...]:
    steps = config.ensemble_scheduling.step
    if not (config.HasField("ensemble_scheduling") or config.platform == "ensemble"):
        return ()
    if not 0 < len(steps) <= MAX_STEPS:
        raise ValueError(f"an ensemble has from 1 to {MAX_STEPS} steps, got {len(steps)}")
    if not all(step.model_name for step in steps):
        raise ValueError("a step has no model_name")
    if not config.output:
        raise ValueError("an ensemble needs an output")
    return tuple(
        StepSettings(
            model=step.model_name,
            version=step.model_version if step.model_version > 0 else None,
            inputs=dict(sorted(step.input_map.items())),
            outputs=dict(sorted(step.output_map.items())),
        )
        for step in steps
    )


def read_sequences(config: Message) -> Sequences | None:
    if not config.HasField("sequence_batching"):
        return None
    given = config.sequence_batching
    state = {each.input_name: _state(each, config) for each in given.state}
    if len(state) < len(given.state):
        raise ValueError("two states have the same input_name")
    controls = (_control(each.name, c) for each in given.control_input for c in each.control)
    return Sequences(state, tuple(controls), given.max_sequence_idle_microseconds / 1e6 or None)


def _state(state: Message, config: Message) -> DeclaredState:
    what = f"state {quote(state.input_name)}"
    if len(state.initial_state) > 1:
        raise ValueError(f"{what} has more than one initial_state")
    initial = state.initial_state[0] if state.initial_state else None
    if initial and min(initial.dims, default=0) < 0:
        raise ValueError(f"{what}: an initial_state has no free dims")
    # With no initial state, Triton gives each free dim the size 1.
    dims = [*initial.dims] if initial else [size if size >= 0 else 1 for size in state.dims]
    file = None
    if initial and initial.data_file:
        if (name := inner_path(f"initial_state/{initial.data_file}")) is None:
            raise ValueError(f"{what}: its data_file is hidden or lies outside the model's folder")
        file = Path(name)
    return DeclaredState(
        output=state.output_name,
        shape=[-1, *dims] if config.max_batch_size else dims,
        file=file,
        returned=any(output.name == state.output_name for output in config.output),
    )


def _control(input: str, control: Message) -> Control:
    if not 0 <= control.kind < len(_KINDS):
        raise ValueError(f"{control.kind} is not a control's kind")
    values = (*control.int32_false_true, *control.fp32_false_true, *control.bool_false_true)
    if (kind := _KINDS[control.kind]) != "id" and len(values) != 2:
        raise ValueError(f"control_input {quote(input)} needs one value for false and one for true")
    return Control(input, kind, values)
