"""Find the shape that a state starts with: each free axis grows, or follows a caller's input."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from shapeserve.errors import InferenceFailed, InvalidSettings
from shapeserve.runtime.program import Program
from shapeserve.runtime.samples import Sample, run_all, time_limit
from shapeserve.serving.sequences.state import Size
from shapeserve.tensors.signature import TensorSpec

Place = tuple[str, int]  # an input, and one of its axes

_SECONDS = 20.0  # for each run


def initial_sizes(
    program: Program, sample: Sample, outputs: Mapping[str, str], given: Collection[TensorSpec]
) -> dict[str, tuple[Size, ...]]:
    """`outputs` are by state input, and `given` are the inputs that callers send."""
    specs = [program.signature.inputs[name] for name in outputs]
    if unranked := next((spec for spec in specs if spec.shape.dims is None), None):
        raise _unknown(unranked, outputs, "its rank is not known")
    named = {
        dim.name: (spec.name, axis)
        for spec in reversed([*given])
        for axis, dim in enumerate(spec.shape.dims or ())
        if dim.name
    }
    sizes: dict[Place, Size] = {}
    unnamed: list[Place] = []
    is_fixed = all(spec.shape.is_fully_defined() for spec in specs)
    made = None if is_fixed else _made(program, sample, outputs, {})
    for spec in specs:
        declared = program.signature.outputs[outputs[spec.name]].shape.sizes
        for axis, dim in enumerate(spec.shape.dims or ()):
            place = spec.name, axis
            growth = made[place] - sample.shapes[spec.name][axis] if made else None
            if dim.is_fixed:
                sizes[place] = dim.size
            elif growth and growth > 0 and (declared is None or declared[axis] < 0):
                sizes[place] = 0
            elif dim.name in named and not growth:
                sizes[place] = named[dim.name]
            elif growth == 0:
                unnamed.append(place)
            else:
                raise _unknown(spec, outputs, f"nothing gives the size of its axis {axis}")
    if unnamed:
        sizes |= _by_trial(program, sample, outputs, given, unnamed)
    return {s.name: tuple(sizes[s.name, axis] for axis in range(len(s.shape))) for s in specs}


def _by_trial(
    program: Program,
    sample: Sample,
    outputs: Mapping[str, str],
    given: Collection[TensorSpec],
    places: list[Place],
) -> dict[Place, Size]:
    """For a file that names no dims. They follow an input if it runs only with the two equal."""

    def runs(state: Mapping[Place, int], inputs: Mapping[Place, int]) -> bool:
        made = _made(program, sample, outputs, {**state, **inputs})
        return made is not None and all(made[place] == size for place, size in state.items())

    for axis in range(max((spec.shape.rank or 0 for spec in given), default=0)):
        free = [(s.name, axis) for s in given if -1 in (s.shape.sizes or ())[axis : axis + 1]]
        inputs = dict.fromkeys(free, 3)
        if free and runs(dict.fromkeys(places, 3), inputs):
            unequal = (dict.fromkeys(places, size) | inputs for size in (2, 4, 6))
            if not any(_made(program, sample, outputs, sizes) for sizes in unequal):
                return dict.fromkeys(places, free[0])
    tried = {(name, axis): sample.shapes[name][axis] for name, axis in places}
    others = ({place: size + more for place, size in tried.items()} for more in (1, 2))
    if any(_made(program, sample, outputs, other) for other in others):
        name, axis = places[0]
        spec = program.signature.inputs[name]
        raise _unknown(spec, outputs, f"nothing gives the size of its axis {axis}")
    return {**tried}  # the only sizes that the graph takes


def _made(
    program: Program, sample: Sample, outputs: Mapping[str, str], changed: Mapping[Place, int]
) -> dict[Place, int] | None:
    """The sizes of the next state. None if the run fails, or changes a rank."""
    shapes = {
        name: tuple(changed.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in sample.shapes.items()
    }
    with suppress(InferenceFailed), time_limit(_SECONDS) as control:
        feeds = sample.require().with_shapes(shapes).small_feeds()
        results = run_all(program.engine, feeds, control)
        made = {name: results[output].shape for name, output in outputs.items()}
        if all(len(shape) == len(shapes.get(name, ())) for name, shape in made.items()):
            return {(n, axis): size for n, shape in made.items() for axis, size in enumerate(shape)}
    return None


def _unknown(spec: TensorSpec, outputs: Mapping[str, str], why: str) -> InvalidSettings:
    shape = [max(size, 1) for size in spec.shape.sizes or (1,)]
    return InvalidSettings(
        f"the state {spec.name!r} has the shape {spec.shape}, and {why}",
        hint=f'give its first shape, as in "{spec.name}" = '
        f'{{ output = "{outputs[spec.name]}", shape = {shape} }}',
    )
