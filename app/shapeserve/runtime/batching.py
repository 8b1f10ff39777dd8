"""Decide whether requests may share a run: the signature, the walk and a probe must all agree."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed, InvalidModel
from shapeserve.formats.onnx_file import OnnxFile
from shapeserve.graph.rows import RowsMayMix, RowWalk
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.samples import TRIAL_SIZES, random_array, sample_shapes
from shapeserve.tensors.signature import Feeds, Port, Signature

_PROBE_ROWS = 3
_MAX_PROBE_ELEMENTS = 1 << 25  # in one row


@dataclass(frozen=True)
class Verdict:
    enabled: bool
    reason: str
    final: bool = True  # False if no probe ran, and other shapes might let one


def judge_batching(taken: Signature, prove: Callable[[], object]) -> Verdict:
    """`taken` is what the engine takes; `prove` is `prove_rows_independent` for that engine."""
    try:
        _check_signature(taken)
        prove()
    except RowsMayMix as reason:
        return Verdict(False, str(reason))
    except (InferenceFailed, InvalidModel) as error:
        return Verdict(False, f"the probe could not run: {error}", final=False)
    return Verdict(True, "no operator mixes rows, and a probe gave the same rows batched as alone")


def prove_rows_independent(
    engine: Engine, file: OnnxFile, inputs: list[Port], batched: Collection[str]
) -> Callable[[int], Feeds]:
    """Raises `RowsMayMix` if they are not. Returns a maker of feeds with so many distinct rows."""
    walk = RowWalk(file.model, file.data_dir, batched)
    del file
    rng = np.random.default_rng(0)
    one_row = feeds_that_run(engine, inputs, rng, batched)

    def make_feeds(rows: int) -> Feeds:
        ports = (port for port in inputs if port.name in batched)
        return one_row | {
            p.name: random_array(p.dtype, (rows, *one_row[p.name].shape[1:]), rng) for p in ports
        }

    walk.prove(make_feeds)
    _probe(engine, make_feeds, batched)
    return make_feeds


def _check_signature(signature: Signature) -> None:
    if not signature.main_inputs:
        raise RowsMayMix("the model has no inputs")
    for port in (*signature.main_inputs, *signature.outputs.values()):
        if port.kind != "tensor" or port.optional:
            raise RowsMayMix(f"{port.name!r} is not a plain tensor")
    for port in signature.main_inputs:
        if not port.shape.dims:
            raise RowsMayMix(f"input {port.name!r} has no batch axis")
        if (size := port.shape[0]) >= 0:
            hint = "; a resize to -1 can open it" if size == 1 else ""
            raise RowsMayMix(f"input {port.name!r} has axis 0 fixed at {size}{hint}")
    for places in signature.named_dims().values():
        if len({axis == 0 for _, axis in places}) > 1:
            raise RowsMayMix(f"input {places[0][0]!r} shares a batch dim with another axis")


def feeds_that_run(
    engine: Engine, inputs: list[Port], rng: np.random.Generator, one_row: Collection[str] = ()
) -> Feeds:
    """Random feeds at the first trial size that the graph takes."""
    failure = InferenceFailed("its inputs are too large to try")
    tried = []
    for size in TRIAL_SIZES:
        shapes = sample_shapes(inputs, 1, size)
        shapes |= {name: (1, *shapes[name][1:]) for name in one_row}
        if shapes in tried or max(map(math.prod, shapes.values()), default=0) > _MAX_PROBE_ELEMENTS:
            continue
        tried.append(shapes)
        feeds = {port.name: random_array(port.dtype, shapes[port.name], rng) for port in inputs}
        try:
            run_all(engine, feeds)
        except InferenceFailed as error:
            failure = error if len(tried) == 1 else failure
        else:
            return feeds
    raise failure


def run_all(engine: Engine, feeds: Feeds) -> dict[str, Array]:
    names = [output.name for output in engine.outputs]
    return dict(zip(names, engine.run(feeds, names), strict=True))


def check_against_parts(
    engine: Engine, reference: Engine, feeds: Feeds, batched: Collection[str], rows: int = 1
) -> dict[str, Array]:
    """The engine's outputs for a batch, if `reference` gives the same, `rows` at a time."""
    together = run_all(engine, feeds)
    for start in range(0, len(feeds[next(iter(batched))]), rows):
        part = slice(start, start + rows)
        alone = run_all(reference, feeds | {name: feeds[name][part] for name in batched})
        for name, result in together.items():
            if not result.ndim or not agree(result[part], alone[name], engine.tolerance):
                raise RowsMayMix(f"in a probe, output {name!r} differed between batched and alone")
    return together


def _probe(engine: Engine, make_feeds: Callable[[int], Feeds], batched: Collection[str]) -> None:
    feeds = make_feeds(_PROBE_ROWS)
    together = check_against_parts(engine, engine, feeds, batched)
    neighbours = make_feeds(_PROBE_ROWS)
    for name in batched:
        neighbours[name][1] = feeds[name][1]
    # On the CPU the same kernels give the same bits; a GPU may add in another order each time.
    tolerance = 0 if engine.device.is_cpu else engine.tolerance
    for name, changed in run_all(engine, neighbours).items():
        if not agree(changed[1:2], together[name][1:2], tolerance):
            raise RowsMayMix(f"in a probe, a row of output {name!r} changed with its neighbours")


def agree(got: Array, expected: Array, tolerance: float) -> bool:
    if got.shape != expected.shape:
        return False
    if expected.dtype.kind in "biuO":
        return bool(np.array_equal(got, expected))
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
