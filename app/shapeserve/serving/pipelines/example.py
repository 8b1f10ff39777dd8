"""Find made-up inputs that a pipeline runs on, starting from those of its first steps."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shapeserve.errors import InferenceFailed, Overloaded, ShapeserveError
from shapeserve.runtime.samples import Sample
from shapeserve.serving.pipelines.wiring import Wiring
from shapeserve.serving.servable import OwnRequest, SequenceStep, Servable, run
from shapeserve.tensors.samples import TRIAL_SIZES, sample_shapes

_SECONDS = 20.0  # for all the runs


async def find_example(pipeline: Servable, wiring: Wiring, of_steps: Sequence[Sample]) -> Sample:
    """If none runs, the first with its `failure` set. Raises `Overloaded`."""
    samples, failures = [*_candidates(wiring, of_steps)], []
    try:
        async with asyncio.timeout(_SECONDS):
            for sample in samples:
                request = OwnRequest(b"example", SequenceStep("1", start=True, end=True))
                try:
                    wiring.signature.check(feeds := sample.small_feeds())
                    await run(pipeline, request, feeds, tuple(wiring.signature.outputs))
                except Overloaded:
                    raise
                except ShapeserveError as error:
                    failures.append(str(error))
                else:
                    return sample
    except TimeoutError:
        failures.append(f"no run ended in {_SECONDS:g} s")
    return replace(samples[0], failure=InferenceFailed(failures[0]))


def _candidates(wiring: Wiring, of_steps: Sequence[Sample]) -> Iterator[Sample]:
    base, named = Sample({}, {}), dict[str, int]()
    for spec in wiring.signature.main_inputs:
        takers = ((of_steps[step.at], own) for step, own in wiring.takers(spec.name))
        sample, own = next(((s, own) for s, own in takers if own in s.fillers), (None, ""))
        if sample is None:  # the models have their own value for it
            continue
        base.fillers[spec.name] = sample.fillers[own]
        if own in sample.categories:
            base.categories[spec.name] = sample.categories[own]
        if (sizes := sample.shapes.get(own)) is None:
            continue
        if (dims := spec.shape.dims) is not None:
            sizes = sizes if len(sizes) == len(dims) else (1,) * len(dims)
            sizes = tuple(
                named.setdefault(dim.name, dim.nearest(size)) if dim.name else dim.nearest(size)
                for dim, size in zip(dims, sizes, strict=True)
            )
        base.shapes[spec.name] = sizes
    tried = [base.shapes]
    yield base
    ranked = [s for s in wiring.signature.main_inputs if s.name in base.shapes and s.shape]
    for size in TRIAL_SIZES:
        if (other := base.with_shapes(sample_shapes(ranked, 1, size))).shapes not in tried:
            tried.append(other.shapes)
            yield other
