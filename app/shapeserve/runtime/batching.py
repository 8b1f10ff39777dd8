"""Decide whether requests may share a run: the signature, the walk and a probe must all agree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed, InvalidModel
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.graph.rows import RowsMayMix, RowWalk
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.samples import TRIAL_SIZES, random_array, sample_shapes
from shapeserve.tensors.signature import Feeds, Port, Signature

TOLERANCE = 1e-4  # of the largest output
_PROBE_ROWS = 4
_MAX_PROBE_ELEMENTS = 1 << 25  # in one row


@dataclass(frozen=True)
class Verdict:
    enabled: bool
    reason: str
    final: bool = True  # False if no probe ran, and other shapes might let one


def judge_batching(
    engine: Engine, exported: Signature, inputs: list[Port], read_file: Callable[[], OnnxFile]
) -> Verdict:
    """`exported` is what the engine takes; `inputs` give the sizes to probe at."""
    try:
        _check_signature(exported)
        file = read_file()
        walk = RowWalk(file.model, file.data_dir, [port.name for port in inputs])
        del file
        rng = np.random.default_rng(0)
        make_feeds = partial(_random_feeds, _first_shapes_that_run(engine, inputs, rng), rng)
        walk.prove(make_feeds)
        _probe(engine, make_feeds)
    except RowsMayMix as reason:
        return Verdict(False, str(reason))
    except (InferenceFailed, InvalidModel) as error:
        return Verdict(False, f"the probe could not run: {error}", final=False)
    return Verdict(True, "no operator mixes rows, and a probe gave the same rows batched as alone")


def _check_signature(signature: Signature) -> None:
    if not signature.main_inputs:
        raise RowsMayMix("the model has no inputs")
    for port in (*signature.main_inputs, *signature.outputs.values()):
        if port.kind != "tensor" or port.optional:
            raise RowsMayMix(f"{port.name!r} is not a plain tensor")
    for port in signature.main_inputs:
        if not port.shape.dims:
            raise RowsMayMix(f"input {port.name!r} has no batch axis")
        if not (batch := port.shape.dims[0]).is_unbounded:
            raise RowsMayMix(f"input {port.name!r} has axis 0 limited to {batch}")
    for places in signature.named_dims().values():
        if len({axis == 0 for _, axis in places}) > 1:
            raise RowsMayMix(f"input {places[0][0]!r} shares a batch dim with another axis")


RowShapes = list[tuple[Port, tuple[int, ...]]]


def _first_shapes_that_run(
    engine: Engine, inputs: list[Port], rng: np.random.Generator
) -> RowShapes:
    failure = InferenceFailed("its inputs are too large to try")
    tried = []
    for size in TRIAL_SIZES:
        shapes = sample_shapes(inputs, 1, size)
        rows = [(port, shapes[port.name][1:]) for port in inputs]
        if rows in tried or any(np.prod(row, dtype=float) > _MAX_PROBE_ELEMENTS for _, row in rows):
            continue
        tried.append(rows)
        try:
            _run(engine, _random_feeds(rows, rng, 1))
        except InferenceFailed as error:
            failure = error if len(tried) == 1 else failure
        else:
            return rows
    raise failure


def _random_feeds(rows: RowShapes, rng: np.random.Generator, batch: int) -> Feeds:
    return {port.name: random_array(port.dtype, (batch, *row), rng) for port, row in rows}


def _run(engine: Engine, feeds: Feeds) -> dict[str, Array]:
    names = [output.name for output in engine.outputs]
    return dict(zip(names, engine.run(feeds, names), strict=True))


def _probe(engine: Engine, make_feeds: Callable[[int], Feeds]) -> None:
    feeds = make_feeds(_PROBE_ROWS)
    together = _run(engine, feeds)
    for row in range(_PROBE_ROWS):
        alone = _run(engine, {name: array[row : row + 1] for name, array in feeds.items()})
        for name, batched in together.items():
            if not rows_agree(batched[row : row + 1], alone[name], TOLERANCE):
                raise RowsMayMix(f"in a probe, output {name!r} differed between batched and alone")
    neighbours = make_feeds(_PROBE_ROWS)
    for name, array in feeds.items():
        neighbours[name][1] = array[1]
    for name, changed in _run(engine, neighbours).items():
        if not rows_agree(changed[1:2], together[name][1:2], 0):
            raise RowsMayMix(f"in a probe, a row of output {name!r} changed with its neighbours")


def rows_agree(got: Array, expected: Array, tolerance: float) -> bool:
    if got.shape != expected.shape:
        return False
    if expected.dtype.kind in "biuO":
        return bool(np.array_equal(got, expected))
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
