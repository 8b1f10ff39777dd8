"""Whatever is merged, repaired or padded equals its parts, at several widths."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from shapeserve import Context, Model, errors
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import BufferReader
from shapeserve.runtime.batching.padding import Fill, judge_padding
from shapeserve.runtime.batching.safety import holds_at
from shapeserve.runtime.footprint import Footprint
from shapeserve.runtime.program import Program
from shapeserve.serving.scheduling.batcher import Batcher
from shapeserve.serving.scheduling.batching import QueuedRequest
from tests.support.graphs import floats, plain_session
from tests.support.random_graphs import random_graph, random_graph_on_any_axes

WIDTHS = (1, 2, 3, 4, 6, 8, 12)
BATCHES = (2, 3, 4, 8)
SEEDS = 150


def as_written(source):
    """The optimiser drops some reshapes that would fail."""
    return plain_session(source, optimise=False)


def answer(session, feeds):
    try:
        return session.run(None, feeds)[0]
    except Exception:  # the engine's exceptions share no narrower base
        return None


def requests(rows, width):
    """The last is all NaN, which shows even where a neighbour's weight is zero."""
    x, e = floats(rows, width), floats(rows, 1, seed=1)
    x[-1] = e[-1] = np.nan
    return {"x": x, "e": e}


def each_alone(session, feeds):
    rows = [{name: array[[row]] for name, array in feeds.items()} for row in range(len(feeds["x"]))]
    return [answer(session, row) for row in rows]


def assert_rows_equal(together, alone, case):
    assert all(part is not None for part in alone), case
    np.testing.assert_allclose(together[:-1], np.concatenate(alone[:-1]), 1e-3, 1e-4, err_msg=case)


def judged(source):
    program = Program.load(ModelFile(BufferReader(source)), Context(threads=1))
    sample = program.find_sample()
    return program, sample, program.judge_batching(sample)


@pytest.mark.parametrize("first", range(0, 4 * SEEDS, SEEDS))
def test_whatever_is_merged_equals_its_parts(first):
    seen = Counter()
    for seed in range(first, first + SEEDS):
        source = random_graph(seed)
        program, _, verdict = judged(source)
        session = as_written(source)
        for width in WIDTHS if verdict.on_axis_0 else ():
            shapes = {"x": (1, width), "e": (1, 1)}
            is_merged = verdict.every_shape or holds_at(program.origin.tracer, shapes)
            seen[verdict.every_shape, is_merged] += 1
            for feeds in (requests(rows, width) for rows in BATCHES if is_merged):
                if (together := answer(session, feeds)) is not None:
                    assert_rows_equal(together, each_alone(session, feeds), f"{seed} at {width}")

    # Merged at every width, merged at some, and refused at some.
    assert min(seen[True, True], seen[False, True], seen[False, False]) > 3, seen


def request_of(signature, axes, rows, width, seed):
    feeds = {}
    for at, spec in enumerate(signature.main_inputs):
        shape = [width if size < 0 else size for size in spec.shape.sizes]
        shape[axes.get(spec.name, 0)] = rows
        feeds[spec.name] = floats(*shape, seed=2 * seed + at)
    return QueuedRequest(b"", 0, feeds, ("y",), None)


def check_on_any_axes(seed, seen):
    source = random_graph_on_any_axes(seed)
    program, _, verdict = judged(source)
    moved = "".join(name for name in "xey" if name in verdict.axes)
    seen[moved or "axis 0" if verdict.enabled else "refused"] += 1
    batcher = Batcher(program, None, verdict, None, Footprint(program, 1 << 30, 1 << 30))
    session = plain_session(source)
    for width, counts in product(WIDTHS if verdict.enabled else (), [(1, 1, 1), (2, 1, 3, 2)]):
        batch = [
            request_of(program.signature, verdict.axes, rows, width, at)
            for at, rows in enumerate(counts)
        ]
        for array in batch[-1].feeds.values():
            array[...] = np.nan
        shapes = {name: array.shape for name, array in batch[0].feeds.items()}
        if not (verdict.every_shape or holds_at(program.origin.tracer, shapes, verdict.axes)):
            seen["shapes refused"] += 1
            continue
        for request in batch:
            batcher.classify(request)
        assert len({request.kind for request in batch}) == 1
        for request, own in zip(batch[:-1], batcher.execute(batch, None, False), strict=False):
            alone, case = answer(session, request.feeds), f"{seed} at {width}"
            assert (alone is None) == isinstance(own, Exception), case
            if alone is not None:
                assert own["y"].flags.c_contiguous, case
                np.testing.assert_allclose(own["y"], alone, 1e-3, 1e-4, err_msg=case, strict=True)
                seen["compared"] += 1


@pytest.mark.parametrize("first", range(0, 2 * SEEDS, SEEDS))
def test_whatever_is_merged_on_other_axes_equals_its_parts(first):
    seen = Counter()
    for seed in range(first, first + SEEDS):
        check_on_any_axes(seed, seen)

    assert min(seen[kind] for kind in ("xey", "xe", "refused", "shapes refused")) > 3, seen


@pytest.mark.parametrize("width", ["S", 4])
def test_a_static_export_with_its_batch_opened_gives_each_row_its_own_answer(width):
    methods = Counter()
    for seed in range(SEEDS):
        source = random_graph(seed, f"float[1, {width}] x, float[1, 1] e")
        model, session = Model().build(source, Context(threads=1)), as_written(source)
        try:
            model.resize({"x": [-1, -1 if width == "S" else width], "e": [-1, 1]})
        except errors.ShapeMismatch:
            methods["refused"] += 1
            continue
        methods[model.resize_method] += 1
        for feeds in (requests(3, w) for w in WIDTHS if width in ("S", w)):
            alone = each_alone(session, feeds)
            if all(part is not None and part.size for part in alone):
                assert_rows_equal(model.run(feeds)["y"], alone, f"{seed} at {feeds['x'].shape}")

    assert min(methods[name] for name in ("repaired", "row_by_row", "refused")) > 3, methods


def test_whatever_is_padded_equals_its_parts():
    padded = 0
    for seed in range(2 * SEEDS):
        source = random_graph(seed)
        program, sample, verdict = judged(source)
        fills = {"x": Fill(1, np.float32(0))}
        probe = (
            verdict.on_axis_0 and judge_padding(program.engine, program.signature, sample, fills)[0]
        )
        session, lengths = as_written(source), []
        for length in range(33, 41) if probe else ():
            shapes = {"x": (1, length), "e": (1, 1)}
            runs = answer(session, requests(1, length)) is not None
            if runs and holds_at(program.origin.tracer, shapes) and probe.holds_at(shapes, length):
                lengths.append(length)
        if len(lengths) > 1:
            rows = [floats(1, length, seed=length) for length in lengths]
            e = floats(len(rows), 1)
            together = answer(session, {"x": probe.padding.join("x", rows, lengths[-1]), "e": e})
            for at, (x, length) in enumerate(zip(rows, lengths, strict=True)):
                own = probe.padding.trim("y", together[[at]], length)
                alone = answer(session, {"x": x, "e": e[[at]]})
                np.testing.assert_allclose(own, alone, 1e-3, 1e-4, err_msg=f"{seed} at {length}")
            padded += 1

    assert padded > 10
