"""Find the shape that a state starts with: each free axis grows, or follows a caller's input.

Where the file names no dims, trial runs tell. An axis that they leave open is never guessed.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from shapeserve.errors import InvalidSettings
from shapeserve.runtime.program import Program
from shapeserve.runtime.samples import Sample
from shapeserve.serving.config.state_settings import StateSettings
from shapeserve.serving.sequences.state import Size
from shapeserve.serving.sequences.trial_runs import Group, Place, Sizes, TrialRuns
from shapeserve.tensors.signature import TensorSpec


def initial_sizes(
    program: Program,
    sample: Sample,
    states: Mapping[str, StateSettings],
    given: Collection[TensorSpec],
    batch: Size,
) -> dict[str, tuple[Size, ...]]:
    """`given` are the callers' inputs. A stated -1 follows `batch` if nothing else decides."""
    search = _Search(program, sample, states, given)
    search.read_names()
    if search.left:
        search.find_sources()
        search.settle({place: batch for place in search.left if states[place[0]].shape})
        search.find_only_sizes()
    search.start_the_rest_empty()
    found = sorted(search.sizes.items())
    return {name: tuple(size for place, size in found if place[0] == name) for name in states}


class _Search:
    def __init__(
        self,
        program: Program,
        sample: Sample,
        states: Mapping[str, StateSettings],
        given: Collection[TensorSpec],
    ) -> None:
        self._program, self._sample, self._states = program, sample, states
        self._inputs = program.signature.inputs
        self._callers: dict[str | Place, Group] = defaultdict(list)  # free axes, by dim name
        for spec in given:
            for axis, dim in enumerate(spec.shape.dims or ()):
                if not dim.is_fixed:
                    self._callers[dim.name or (spec.name, axis)].append((spec.name, axis))
        self.sizes: dict[Place, Size] = {}
        self.left: list[Place] = []
        self._growing: list[Place] = []

    @cached_property
    def _trials(self) -> TrialRuns:
        outputs = {name: state.output for name, state in self._states.items()}
        return TrialRuns(self._program, self._sample, outputs)

    def settle(self, sizes: Mapping[Place, Size]) -> None:
        self.sizes |= sizes
        self.left = [place for place in self.left if place not in sizes]

    def read_names(self) -> None:
        for name, state in self._states.items():
            declared = self._inputs[name].shape
            dims, shape = declared.dims, declared.sizes if state.shape is None else state.shape
            if shape is None:
                raise self._unknown(name, "its rank is not known")
            for axis, size in enumerate(shape):
                tied = self._callers.get(dims[axis].name or "") if dims else None
                if size >= 0:
                    self.sizes[name, axis] = size
                elif state.shape is None and self._grows((name, axis)):
                    self._growing.append((name, axis))
                elif tied:
                    self.sizes[name, axis] = tied[0]
                    tied.append((name, axis))
                else:
                    self.left.append((name, axis))

    def _grows(self, place: Place) -> bool:
        return self._trials.next({}).get(place, 0) > self._trials.sizes.get(place, 0)

    @cached_property
    def _changes(self) -> list[tuple[Place, Sizes]]:
        """For each free axis of the callers', other sizes that run. Empty where none were found."""
        trials = self._trials
        steady = [place for place in self.left if trials.is_steady({}, [place])]
        callers = [[p for p in group if p in trials.sizes] for group in self._callers.values()]
        groups = [*self._alike(steady), *callers]
        return [
            (own[0], trials.change(own, [group for group in groups if group is not own], steady))
            for own in callers
        ]

    def find_sources(self) -> None:
        """An axis follows one of the callers' if the model runs only with the two equal."""
        trials = self._trials
        # An input that may be one row for all says less about the batch.
        changes = sorted(self._changes, key=lambda each: bool(trials.next(each[1] | {each[0]: 1})))
        for source, changed in changes:
            for group in self._alike(self.left) if changed else ():
                size = changed[source]
                equal, *unequal = (
                    changed | dict.fromkeys(group, each) for each in (size, size + 1, 2 * size)
                )
                is_tied = trials.is_steady(equal, group) and not any(map(trials.next, unequal))
                # Not if the size is merely the only one that the axis takes.
                if is_tied and (group[0] in changed or trials.sizes[group[0]] != size):
                    self.settle(dict.fromkeys(group, source))

    def find_only_sizes(self) -> None:
        """Of axes that take no other size, whichever of the callers' axes changes."""
        trials = self._trials
        if not all(changed for _, changed in self._changes):
            return
        moved = {place for _, changed in self._changes for place in changed}
        only = [
            place
            for group in self._alike(self.left)
            if moved.isdisjoint(group) and self._takes_no_other_size(group)
            for place in group
        ]
        if self._takes_no_other_size(only):
            self.settle({place: trials.sizes[place] for place in only})

    def _takes_no_other_size(self, places: list[Place]) -> bool:
        trials = self._trials
        if not (trials.is_steady({}, places) and trials.sizes.keys() >= {*places}):
            return False
        return not any(trials.next({p: trials.sizes[p] + more for p in places}) for more in (1, 2))

    def start_the_rest_empty(self) -> None:
        rest = self._growing + self.left
        if rest and not self._fills_up(rest):
            for group in self._alike(rest):
                if not self._fills_up(group):
                    name, axis = group[0]
                    raise self._unknown(name, f"nothing gives the size of its axis {axis}")
        self.settle(dict.fromkeys(rest, 0))

    def _fills_up(self, places: list[Place]) -> bool:
        """Whether two steps from an empty state each lengthen it.

        A convolution's cache must start as zeros, and either cannot start empty or is full at once.
        """
        empty = dict.fromkeys([*places, *(p for p, size in self.sizes.items() if size == 0)], 0)
        free = [place for place, size in self.sizes.items() if not isinstance(size, int)]
        free += [place for group in self._callers.values() for place in group]
        for step in dict.fromkeys(free, 1), {}:
            first = self._trials.next(step | empty)
            if all(first.get(place) for place in places):
                second = self._trials.next(step | {p: first.get(p, 0) for p in empty})
                # It fails if a mask must lengthen too, and then the sample has shown the growth.
                if all(second[p] > first[p] if second else p in self._growing for p in places):
                    return True
        return False

    def _alike(self, places: Iterable[Place]) -> list[Group]:
        """A model may have dozens of states, but those of one shape use each axis in one way."""
        groups = defaultdict(list)
        for name, axis in places:
            kind = self._inputs[name].shape.sizes, self._sample.shapes.get(name), axis
            groups[kind].append((name, axis))
        return [*groups.values()]

    def _unknown(self, name: str, why: str) -> InvalidSettings:
        shape = self._inputs[name].shape
        sizes = ", ".join("?" if size < 0 else str(size) for size in shape.sizes or (-1,))
        return InvalidSettings(
            f"the state {name!r} has the shape {shape}, and {why}",
            hint=f'give its first shape, as in "{name}" = {{ output = '
            f'"{self._states[name].output}", shape = [{sizes}] }}, where each ? is a number of '
            "zeros, -1 for the batch, or 0 to start empty",
        )
