"""Suggest which axis of each input may hold the batch. Only the proof and the probe decide."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice, product
from types import MappingProxyType
from typing import TypeAlias

from shapeserve.errors import listing
from shapeserve.tensors.signature import Signature, TensorSpec

Axes: TypeAlias = Mapping[str, int]  # where the batch is, by tensor; left out where that is axis 0

FIRST_AXES: Axes = MappingProxyType({})
_MAX_COMBINATIONS = 4096


def other_axes(signature: Signature) -> Iterator[Axes]:
    """Choices of one free axis for each input, other than axis 0 of all. The likeliest is first."""
    free = {spec.name: _free_axes(spec) for spec in signature.main_inputs}
    tied = [{p for p in places if p[0] in free} for places in signature.named_dims().values()]
    by_name = (dict(places) for places in tied if len(places) == len(free))
    # A model may have dozens of states, but those of one shape have their batch in one place.
    kinds = {spec.name: spec.shape.sizes for spec in signature.main_inputs}
    of_kind = {kind: free[name] for name, kind in kinds.items()}
    alike = (dict(zip(of_kind, axes, strict=True)) for axes in product(*of_kind.values()))
    by_kind = ({name: axes[kind] for name, kind in kinds.items()} for axes in alike)
    every = (dict(zip(free, axes, strict=True)) for axes in product(*free.values()))
    named = sorted(
        by_name, key=lambda axes: (not is_named_batch(signature, axes), max(axes.values()))
    )
    seen = [dict.fromkeys(free, 0)]
    for axes in islice(chain(named, by_kind, every), _MAX_COMBINATIONS):
        chosen = {*axes.items()}
        is_free = all(axes.get(name) in own for name, own in free.items())
        # Dims of one name are equal, so the batch cannot lengthen only some of them.
        if is_free and axes not in seen and all(t <= chosen or not t & chosen for t in tied):
            seen.append(axes)
            yield {name: axes[name] for name in free if axes[name]}


def is_named_batch(signature: Signature, axes: Axes) -> bool:
    return any(_says_batch(signature.dim(*place).name) for place in axes.items())


def describe_axes(axes: Axes) -> str:
    """Such as `axis 1 of 'h', 'hn' and axis 2 of 'y'`."""
    return " and ".join(
        f"axis {axis} of {listing([name for name in axes if axes[name] == axis])}"
        for axis in sorted({*axes.values()})
    )


def _free_axes(spec: TensorSpec) -> list[int]:
    dims = spec.shape.dims or ()
    free = [axis for axis, dim in enumerate(dims) if not dim.is_fixed]
    return sorted(free, key=lambda axis: not _says_batch(dims[axis].name))


def _says_batch(name: str | None) -> bool:
    return "batch" in (name or "").lower()
