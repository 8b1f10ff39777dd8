"""Find the shape that a state starts with: each free axis grows, or follows a caller's input.

Where the file names no dims, trial runs tell. An axis that they leave open is never guessed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, combinations, islice

from shapeserve.errors import InferenceFailed, InvalidSettings
from shapeserve.runtime.program import Program
from shapeserve.runtime.samples import Sample, run_all, time_limit
from shapeserve.serving.config.state_settings import StateSettings
from shapeserve.serving.sequences.state import Size
from shapeserve.tensors.signature import TensorSpec

Place = tuple[str, int]  # an input, and one of its axes

_SECONDS = 20.0  # for each run
_MAX_CHOICES = 64  # of axes that may follow one of the caller's


def initial_sizes(
    program: Program,
    sample: Sample,
    states: Mapping[str, StateSettings],
    given: Collection[TensorSpec],
    batch: Size,
) -> dict[str, tuple[Size, ...]]:
    """`given` are the callers' inputs. A stated -1 follows `batch` if nothing else decides."""
    trials = _Trials(program, sample, states, given)
    named = {
        dim.name: (spec.name, axis)
        for spec in reversed([*given])
        for axis, dim in enumerate(spec.shape.dims or ())
        if dim.name
    }
    sizes: dict[Place, Size] = {}
    left: list[Place] = []
    ranks = {}
    for name, state in states.items():
        dims = program.signature.inputs[name].shape.dims
        if dims is None and state.shape is None:
            raise trials.unknown(name, "its rank is not known")
        ranks[name] = len(state.shape or dims or ())
        for axis in range(ranks[name]):
            place, source = (name, axis), named.get(dims[axis].name or "") if dims else None
            if state.shape is not None and state.shape[axis] >= 0:
                sizes[place] = state.shape[axis]
            elif state.shape is None and dims and dims[axis].is_fixed:
                sizes[place] = dims[axis].size
            elif state.shape is None and trials.grows(place):
                sizes[place] = 0
            elif source:
                sizes[place] = source
            else:
                left.append(place)
    sizes |= trials.sources(left, sizes)
    sizes |= {p: batch for p in left if p not in sizes and states[p[0]].shape is not None}
    sizes |= trials.own_sizes([place for place in left if place not in sizes], sizes)
    return {name: tuple(sizes[name, axis] for axis in range(ranks[name])) for name in states}


class _Trials:
    """Runs of the sample with some sizes changed."""

    def __init__(
        self,
        program: Program,
        sample: Sample,
        states: Mapping[str, StateSettings],
        given: Collection[TensorSpec],
    ) -> None:
        self._program, self._sample, self._states = program, sample, states
        self._inputs = program.signature.inputs
        self._callers = _free_places(given)
        self._tried = {
            (name, axis): size
            for name, shape in sample.shapes.items()
            for axis, size in enumerate(shape)
        }
        is_fixed = not _free_places(self._inputs[name] for name in states)
        self._next = {} if is_fixed else self._made({})
        # A window cuts the sample's state short, and a size of 1 may have been broadcast.
        changed = {
            place: size
            for place, size in self._next.items()
            if size < self._tried[place] or size > self._tried[place] == 1
        }
        if changed and changed.items() <= (steady := self._made(changed)).items():
            self._tried, self._next = self._tried | changed, steady

    def grows(self, place: Place) -> bool:
        name, axis = place
        declared = self._program.signature.outputs[self._states[name].output].shape.sizes
        is_free = declared is None or declared[axis] < 0
        return is_free and place in self._next and self._next[place] > self._tried[place]

    def sources(self, places: list[Place], known: Mapping[Place, Size]) -> dict[Place, Place]:
        """Axes follow one of the callers' if the model runs only with the two equal."""
        found: dict[Place, Place] = {}
        places = [place for place in places if place in self._next]
        for axis in sorted({axis for _, axis in self._callers}):
            free = [place for place in self._callers if place[1] == axis]
            tied = free + [place for place, size in known.items() if size in free]
            groups = self._alike(place for place in places if place not in found)
            choices = (c for n in range(len(groups)) for c in combinations(groups, n + 1))
            for choice in islice(choices, _MAX_CHOICES):
                if self._must_equal(chosen := [*chain(*choice)], tied, places):
                    found |= dict.fromkeys(chosen, free[0])
                    break
        return found

    def _must_equal(self, chosen: list[Place], tied: list[Place], every: list[Place]) -> bool:
        for size in 3, 5:  # one size alone might be the only one that an axis takes
            made = self._made(changed := dict.fromkeys(chosen + tied, size))
            if not made or any(made[p] != changed.get(p, self._tried[p]) for p in every):
                return False
        unequal = (dict.fromkeys(chosen, size) | dict.fromkeys(tied, 3) for size in (2, 4, 6))
        return not any(map(self._made, unequal))

    def own_sizes(self, places: list[Place], known: Mapping[Place, Size]) -> dict[Place, int]:
        """For axes that follow nothing: the only size that runs, or 0 for a window that fills."""
        sizes: dict[Place, int] = {}
        for group in self._alike(places):
            if self._is_only_size(group):
                sizes |= {place: self._tried[place] for place in group}
            elif self._fills_up(group, known):
                sizes |= dict.fromkeys(group, 0)
            else:
                name, axis = group[0]
                raise self.unknown(name, f"nothing gives the size of its axis {axis}")
        fixed = [place for place, size in sizes.items() if size]
        if fixed and not self._is_only_size(fixed):
            raise self.unknown(fixed[0][0], f"nothing gives the size of its axis {fixed[0][1]}")
        return sizes

    def _is_only_size(self, places: list[Place]) -> bool:
        if any(p not in self._next or self._next[p] != self._tried[p] for p in places):
            return False
        return not any(self._made({p: self._tried[p] + more for p in places}) for more in (1, 2))

    def _fills_up(self, places: list[Place], known: Mapping[Place, Size]) -> bool:
        """Whether two short steps from an empty state each lengthen it."""
        following = [place for place, size in known.items() if not isinstance(size, int)]
        short, lengths = dict.fromkeys(self._callers + following, 1), dict.fromkeys(places, 0)
        for _ in range(2):
            made = self._made(short | lengths)
            if not (made and all(made[place] > size for place, size in lengths.items())):
                return False
            lengths = {place: made[place] for place in places}
        return True

    def _alike(self, places: Iterable[Place]) -> list[list[Place]]:
        """A model may have dozens of states, but those of one shape use each axis in one way."""
        groups = defaultdict(list)
        for name, axis in places:
            groups[self._inputs[name].shape.sizes, axis].append((name, axis))
        return [*groups.values()]

    def _made(self, changed: Mapping[Place, int]) -> dict[Place, int]:
        """The sizes of the next state. Empty if the run fails, or changes a rank."""
        sizes = self._tried | dict(changed)
        shapes = {
            name: tuple(sizes[name, axis] for axis in range(len(shape)))
            for name, shape in self._sample.shapes.items()
        }
        with suppress(InferenceFailed), time_limit(_SECONDS) as control:
            feeds = self._sample.require().with_shapes(shapes).small_feeds()
            results = run_all(self._program.engine, feeds, control)
            made = {name: results[state.output].shape for name, state in self._states.items()}
            if all(len(shape) == len(shapes.get(name, ())) for name, shape in made.items()):
                return {(n, at): size for n, shape in made.items() for at, size in enumerate(shape)}
        return {}

    def unknown(self, name: str, why: str) -> InvalidSettings:
        shape = self._inputs[name].shape
        sizes = ", ".join("?" if size < 0 else str(size) for size in shape.sizes or (-1,))
        return InvalidSettings(
            f"the state {name!r} has the shape {shape}, and {why}",
            hint=f'give its first shape, as in "{name}" = {{ output = '
            f'"{self._states[name].output}", shape = [{sizes}] }}, where each ? is a size, -1 for '
            "the batch, or 0 to start empty",
        )


def _free_places(specs: Iterable[TensorSpec]) -> list[Place]:
    return [(s.name, at) for s in specs for at, size in enumerate(s.shape.sizes or ()) if size < 0]
