"""Connect a pipeline's steps by name, check that they fit, and derive its signature."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from shapeserve.errors import InvalidSettings, listing, quote, suggest
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.config.step_settings import StepSettings, step_names
from shapeserve.serving.pipelines.dims import Axes, Dims
from shapeserve.tensors.signature import Signature, TensorSpec


@dataclass(frozen=True)
class Step:
    """The maps go from the model's names to the pipeline's."""

    at: int  # as it is declared
    name: str
    model: str
    version: str | None
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class Wiring:
    signature: Signature
    steps: tuple[Step, ...]  # each after those that it needs

    def takers(self, name: str) -> list[tuple[Step, str]]:
        """The steps that take this tensor, each with its own name for it."""
        return [(s, own) for s in self.steps for own, given in s.inputs.items() if given == name]

    def needed_for(self, outputs: Collection[str], always: Collection[int] = ()) -> list[Step]:
        """Each with only the outputs that are needed. `always` are steps that run in any case."""
        wanted, steps = set(outputs), []
        for step in reversed(self.steps):
            made = {own: name for own, name in step.outputs.items() if name in wanted}
            if made or step.at in always:
                steps.append(replace(step, outputs=made))
                wanted.update(step.inputs.values())
        return steps[::-1]


class _End(NamedTuple):
    """One step's side of a tensor."""

    step: Step
    spec: TensorSpec
    axes: Axes
    verb: str


def wire(settings: ModelSettings, signatures: Sequence[Signature]) -> Wiring:
    """`signatures` are those of the steps' models. Raises `InvalidSettings`."""
    named = zip(step_names(settings.steps), settings.steps, signatures, strict=True)
    steps = [_step(at, *each) for at, each in enumerate(named)]
    makers = _makers(steps)
    for name in settings.outputs:
        if name not in makers:
            hint = suggest(name, makers, "steps' outputs")
            raise InvalidSettings(f"no step makes the output {quote(name)}", hint=hint)
    ordered = _in_order(steps, makers)
    signature = _signature(ordered, signatures, settings.outputs)
    if declared := settings.declared:
        signature = declared.narrow_pipeline(signature)
    wiring = Wiring(signature, ordered)
    needed = {step.at for step in wiring.needed_for(settings.outputs)}
    if unused := next((step for step in ordered if step.at not in needed), None):
        raise InvalidSettings(
            f"step {unused.name!r} makes {listing(unused.outputs.values())}, "
            "and no output needs that",
            hint=f"is a name misspelt? The pipeline would take {listing(signature.inputs)}",
        )
    return wiring


def _step(at: int, name: str, given: StepSettings, signature: Signature) -> Step:
    def mapping(side: str, listed: dict[str, str] | None, known: Collection[str]) -> dict[str, str]:
        for own in listed or ():
            if own not in known:
                hint = suggest(own, known, f"{side}s")
                is_reversed = listed and listed[own] in known
                raise InvalidSettings(
                    f"step {name!r}: model {given.model!r} has no {side} {quote(own)}",
                    hint="the model's name goes on the left" if is_reversed else hint,
                )
        return listed or {}

    inputs = mapping("input", given.inputs, signature.inputs)
    outputs = mapping("output", given.outputs, signature.outputs)
    if given.inputs is None:
        inputs = {spec.name: spec.name for spec in signature.main_inputs}
    if given.outputs is None:
        outputs = {own: own for own in signature.outputs}
    if missing := [n for n, p in signature.inputs.items() if not p.optional and n not in inputs]:
        raise InvalidSettings(f"step {name!r} gives model {given.model!r} no {listing(missing)}")
    return Step(at, name, given.model, given.pinned, inputs, outputs)


def _makers(steps: list[Step]) -> dict[str, Step]:
    makers: dict[str, Step] = {}
    for step in steps:
        for name in step.outputs.values():
            if name in makers:
                raise InvalidSettings(
                    f"both step {makers[name].name!r} and step {step.name!r} make {quote(name)}",
                    hint="give each its own name, in that step's `outputs`",
                )
            makers[name] = step
    return makers


def _in_order(steps: list[Step], makers: dict[str, Step]) -> tuple[Step, ...]:
    needs = {s.at: [makers[n].at for n in s.inputs.values() if n in makers] for s in steps}
    try:
        return tuple(steps[at] for at in TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = [steps[at] for at in error.args[1]]
        links = (
            f"step {a.name!r} makes {quote(name)} for step {b.name!r}"
            for a, b in pairwise(cycle)
            for name in [next(n for n in a.outputs.values() if n in b.inputs.values())]
        )
        raise InvalidSettings(
            f"the steps form a cycle: {', and '.join(links)}",
            hint="a loop needs a `handle` hook, or [state] in its model's settings",
        ) from None


def _signature(
    steps: Sequence[Step], signatures: Sequence[Signature], outputs: list[str]
) -> Signature:
    dims, ends, required = Dims(), dict[str, _End](), set[str]()
    for step in steps:
        for own, name in step.inputs.items():
            spec = signatures[step.at].inputs[own]
            end = _End(step, spec, dims.add(step.at, spec), "takes")
            first = ends.setdefault(name, end)
            _require_fit(name, first, end, dims)
            if first.axes is None:
                ends[name] = first._replace(axes=end.axes)
            if not spec.optional:
                required.add(name)
        for own, name in step.outputs.items():
            spec = signatures[step.at].outputs[own]
            ends[name] = _End(step, spec, dims.add(step.at, spec), "makes")
    specs = {
        name: replace(dims.shaped(end.spec, end.axes), name=name) for name, end in ends.items()
    }
    inputs = [
        replace(specs[name], optional=name not in required, has_default=False)
        for name, end in ends.items()
        if end.verb == "takes"
    ]
    return Signature(inputs, [specs[name] for name in outputs])


def _require_fit(name: str, first: _End, second: _End, dims: Dims) -> None:
    types = {(end.spec.kind, end.spec.dtype, end.spec.key_dtype) for end in (first, second)}
    if len(types) > 1 or not dims.join(first.axes, second.axes):
        a, b = (
            f"step {end.step.name!r} {end.verb} it as {dims.shaped(end.spec, end.axes)!s}"
            for end in (first, second)
        )
        raise InvalidSettings(f"{quote(name)} cannot fit: {a}, but {b}".replace("  ", ", "))
