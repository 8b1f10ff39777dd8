"""Run a stateful model's sample with some sizes changed, to see the sizes of its next state."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, combinations, islice

from shapeserve.errors import InferenceFailed
from shapeserve.runtime.program import Program
from shapeserve.runtime.samples import Sample, run_all, time_limit

Place = tuple[str, int]  # an input, and one of its axes
Sizes = dict[Place, int]
Group = list[Place]  # axes that change as one

_SECONDS = 20.0  # for each run
_MAX_CHOICES = 64
# Two of each, since one size alone might be the only one that some other axis takes.
_CHANGES: tuple[tuple[Callable[[int], int], ...], ...] = (
    (lambda size: size + 2, lambda size: size + 4),
    (lambda size: 3, lambda size: 5),  # for axes that differ in the sample, by broadcasting
    (lambda size: size * 2, lambda size: size * 4),
)


class TrialRuns:
    def __init__(self, program: Program, sample: Sample, outputs: Mapping[str, str]) -> None:
        """`outputs` are by state input."""
        self._engine, self._sample, self._outputs = program.engine, sample, outputs
        self._known: dict[tuple[int, ...], Sizes] = {}
        self.sizes: Sizes = {
            (name, axis): size
            for name, shape in sample.shapes.items()
            for axis, size in enumerate(shape)
        }
        # A window cuts the sample's state short, and a size of 1 may have been broadcast.
        changed = {
            place: size
            for place, size in self.next({}).items()
            if size < self.sizes[place] or size > self.sizes[place] == 1
        }
        if changed.items() <= self.next(changed).items():
            self.sizes |= changed

    def next(self, changed: Mapping[Place, int]) -> Sizes:
        """Empty if the run fails, or changes a rank."""
        sizes = {place: changed.get(place, size) for place, size in self.sizes.items()}
        if (key := tuple(sizes.values())) not in self._known:
            self._known[key] = self._run(sizes)
        return self._known[key]

    def _run(self, sizes: Sizes) -> Sizes:
        shapes = {
            name: tuple(sizes[name, axis] for axis in range(len(shape)))
            for name, shape in self._sample.shapes.items()
        }
        with suppress(InferenceFailed), time_limit(_SECONDS) as control:
            feeds = self._sample.require().with_shapes(shapes).small_feeds()
            results = run_all(self._engine, feeds, control)
            made = {name: results[output].shape for name, output in self._outputs.items()}
            if all(len(shape) == len(shapes.get(name, ())) for name, shape in made.items()):
                return {(n, at): size for n, shape in made.items() for at, size in enumerate(shape)}
        return {}

    def is_steady(self, changed: Mapping[Place, int], places: Iterable[Place]) -> bool:
        """Whether it runs, and leaves these axes of the state as long as they were."""
        made, sizes = self.next(changed), {**self.sizes, **changed}
        return bool(made) and all(made.get(place) == sizes.get(place) for place in places)

    def change(self, own: Group, others: list[Group], steady: list[Place]) -> Sizes:
        """Other sizes for `own`, and for as few of the others as must change too. Empty if none."""

        def with_these(groups: Iterable[Group]) -> Sizes:
            places = [*chain(own, *groups)]
            for pair in _CHANGES:
                trials = [{place: change(self.sizes[place]) for place in places} for change in pair]
                if all(self.is_steady(trial, steady) for trial in trials):
                    return trials[0]
            return {}

        choices = (c for count in range(len(others) + 1) for c in combinations(others, count))
        if found := next(filter(None, map(with_these, islice(choices, _MAX_CHOICES))), None):
            return found
        # With too many to try, start from those that are as long, and leave out one at a time.
        needed = [group for group in others if self.sizes[group[0]] == self.sizes[own[0]]]
        for group in [*needed] if with_these(needed) else ():
            if with_these(fewer := [other for other in needed if other is not group]):
                needed = fewer
        return with_these(needed)
