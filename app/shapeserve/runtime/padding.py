"""Let requests of different lengths share a run, once a probe shows that their answers stay."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shapeserve.engine import Engine
from shapeserve.errors import InferenceFailed, InvalidSettings, ShapeserveError
from shapeserve.runtime.batching import Verdict, agree, feeds_that_run, run_all
from shapeserve.tensors.convert import from_lists
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.samples import random_array
from shapeserve.tensors.signature import Feeds, Signature

# Lengths and what each is padded to. Odd and even ones, since strides and windows care.
_TRIALS = ((1, 8), (5, 6), (11, 16), (26, 31))
_PROBE_ROWS = 3
_LEAST_STEP = 8


class Fill(NamedTuple):
    axis: int
    value: Array


@dataclass(frozen=True)
class Padding:
    fills: dict[str, Fill]
    trimmed: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each output's axes
    # Inputs that mark where a row ends. A row with nothing marked may attend to the padding.
    masks: tuple[str, ...] = ()

    def length(self, feeds: Feeds) -> int | None:
        """None if this request must not be padded."""
        length, *others = {feeds[name].shape[fill.axis] for name, fill in self.fills.items()}
        for name in self.masks:
            axis, value = self.fills[name]
            if not (feeds[name] != value).any(axis).all():
                return None
        return None if others else int(length)

    def group(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape, rounded up so that padding adds at most 7 steps or a quarter."""
        if (fill := self.fills.get(name)) is None:
            return shape
        length = shape[fill.axis]
        step = max(_LEAST_STEP, 1 << length.bit_length() >> 3)
        return _with_size(shape, fill.axis, -(-length // step) * step)

    def join(self, name: str, arrays: Sequence[Array], length: int) -> Array:
        if (fill := self.fills.get(name)) is None:
            return np.concatenate(arrays)
        shape = _with_size(arrays[0].shape, fill.axis, length)
        joined = np.full((sum(map(len, arrays)), *shape[1:]), fill.value)
        start = 0
        for array in arrays:
            joined[start:][tuple(map(slice, array.shape))] = array
            start += len(array)
        return joined

    def trim(self, name: str, result: Array, length: int) -> Array:
        axes = self.trimmed[name]
        return result[tuple(slice(length if axis in axes else None) for axis in range(result.ndim))]


def read_fills(signature: Signature, given: Mapping[str, tuple[int, object]]) -> dict[str, Fill]:
    """Check an axis and a value for each input against the signature."""
    fills = {}
    for name, (axis, value) in given.items():
        try:
            port = signature.input(name)
            fills[name] = Fill(axis, from_lists(value, port.dtype, name))
        except ShapeserveError as error:
            raise InvalidSettings(f"in the model's settings file, 'pad': {error}") from error
        if axis >= len(port.shape.dims or ()):
            raise InvalidSettings(f"input {name!r} of shape {port.shape} has no axis {axis} to pad")
    return fills


def judge_padding(
    engine: Engine, signature: Signature, fills: dict[str, Fill]
) -> tuple[Padding | None, Verdict]:
    """For a model whose rows are already known to be independent."""
    dims = [signature.dim(name, fill.axis) for name, fill in fills.items()]

    def nearest(length: int) -> int:
        for dim in dims:
            length = dim.nearest(length)
        return length

    least = nearest(1) - 1
    trials = {(nearest(least + short), nearest(least + long)) for short, long in _TRIALS}
    trials = {(short, long) for short, long in trials if short < long}
    if not trials:
        return None, Verdict(False, "the padded axes take only one length")
    try:
        padding = _Probe(engine, signature, Padding(fills)).prove(sorted(trials))
    except (_Changed, InferenceFailed) as error:
        return None, Verdict(False, f"in a probe with padding, {error}")
    return padding, Verdict(True, "a probe gave the same answers padded as not")


class _Changed(Exception):
    pass


class _Probe:
    def __init__(self, engine: Engine, signature: Signature, padding: Padding) -> None:
        self._engine, self._ports, self._padding = engine, signature.main_inputs, padding
        self._outputs = signature.outputs.values()
        self._rng = np.random.default_rng(0)
        self._sample = feeds_that_run(engine, self._ports, self._rng)

    def prove(self, trials: list[tuple[int, int]]) -> Padding:
        short, long = trials[-1]
        alone, padded = self._both(self._feeds(short), long)
        trimmed = {
            name: tuple(
                axis
                for axis, sizes in enumerate(zip(result.shape, padded[name].shape, strict=False))
                if sizes == (short, long)
            )
            for name, result in alone.items()
        }
        self._padding = replace(self._padding, trimmed=trimmed)
        if not any(port.dtype.kind == "float" for port in self._outputs):
            raise _Changed("a small change would not show, since no output is a float")
        for short, long in trials:
            for feeds in self._variations(short):
                if name := self._changed_output(feeds, short, long):
                    raise _Changed(f"output {name!r} changed when {short} became {long}")
        masks = []
        for name, fill in self._padding.fills.items():
            feeds = self._feeds(short)
            feeds[name][...] = fill.value
            if self._changed_output(feeds, short, long):
                masks.append(name)
        return replace(self._padding, masks=tuple(masks))

    def _feeds(self, length: int) -> Feeds:
        feeds = {}
        for port in self._ports:
            shape = (_PROBE_ROWS, *self._sample[port.name].shape[1:])
            fill = self._padding.fills.get(port.name)
            shape = _with_size(shape, fill.axis, length) if fill else shape
            feeds[port.name] = array = random_array(port.dtype, shape, self._rng)
            if fill and port.dtype.kind != "string":
                # Each row has something that is not padding, and the first has nothing else.
                np.moveaxis(array, fill.axis, 0)[0] = array[0] = fill.value == 0
        return feeds

    def _variations(self, length: int) -> Iterator[Feeds]:
        """Values that most graphs take; then other signs and sizes, where this one takes them."""
        yield (usual := self._feeds(length))
        for port in self._ports:
            array, wider = usual[port.name], self._rng.uniform(-1, 1, usual[port.name].shape)
            if port.dtype.kind == "float":
                others = [-array, wider, 100 * wider]
            else:
                others = [np.abs(wider) * most + 1 for most in (9, 100) if port.dtype.kind == "int"]
            for other in others:
                feeds = usual | {port.name: other.astype(array.dtype)}
                try:
                    run_all(self._engine, feeds)
                except InferenceFailed:
                    continue
                yield feeds

    def _both(self, feeds: Feeds, length: int) -> tuple[Feeds, Feeds]:
        padded = {name: self._padding.join(name, [array], length) for name, array in feeds.items()}
        return run_all(self._engine, feeds), run_all(self._engine, padded)

    def _changed_output(self, feeds: Feeds, short: int, long: int) -> str | None:
        alone, padded = self._both(feeds, long)
        for name, result in alone.items():
            trimmed = self._padding.trim(name, padded[name], short)
            if not agree(trimmed, result, self._engine.tolerance):
                return name
        return None


def _with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
