"""What callers are told about a pipeline. Most of it comes from its steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shapeserve.errors import InvalidSettings
from shapeserve.serving.lifecycle.served_model import LoadedPipeline, Summary
from shapeserve.serving.pipelines.wiring import Wiring, wire
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tensors.signature import Signature

_MAX_RUNS = 1000  # for one request, through nested pipelines


@dataclass(frozen=True)
class PipelineSummary:
    wiring: Wiring
    labels: dict[str, tuple[str, ...]]  # from settings, by output
    columns: dict[str, tuple[str, ...]]  # by input
    image: ImageDescription | None
    is_stateful: bool
    has_hooks: bool
    runs: int  # of models, for one request

    @property
    def signature(self) -> Signature:
        return self.wiring.signature


def summarise(
    loaded: LoadedPipeline,
    steps: Sequence[Summary | PipelineSummary],
    own_labels: Mapping[str, tuple[str, ...]],
) -> PipelineSummary:
    """Raises `InvalidSettings` if the steps do not fit."""
    wiring = wire(loaded.spec.settings, [summary.signature for summary in steps])
    runs = sum(each.runs if isinstance(each, PipelineSummary) else 1 for each in steps)
    if runs > _MAX_RUNS:
        raise InvalidSettings(f"with its nested pipelines, it has over {_MAX_RUNS} steps")
    labels = {
        name: steps[step.at].labels[own]
        for step in wiring.steps
        for own, name in step.outputs.items()
        if own in steps[step.at].labels and name in wiring.signature.outputs
    }
    columns = {
        name: steps[step.at].columns[own]
        for name in wiring.signature.inputs
        for step, own in wiring.takers(name)
        if own in steps[step.at].columns
    }
    is_stateful = any(summary.is_stateful for summary in steps)
    image = None if is_stateful else _image(wiring, steps)
    has_hooks = loaded.hooks is not None
    return PipelineSummary(
        wiring, {**labels, **own_labels}, columns, image, is_stateful, has_hooks, runs
    )


def _image(wiring: Wiring, steps: Sequence[Summary | PipelineSummary]) -> ImageDescription | None:
    """If it has one input, and all the steps that take it prepare a photo alike."""
    if len(inputs := wiring.signature.main_inputs) != 1:
        return None
    first, *others = (steps[step.at].image for step, _ in wiring.takers(inputs[0].name))
    if first is None or not all(
        other and (other.preprocessing, other.layout) == (first.preprocessing, first.layout)
        for other in others
    ):
        return None
    return replace(first, input=inputs[0], classifier=None, why_no_labels="it is a pipeline")
