"""Which dims of a pipeline's tensors must be equal, and what that leaves of their ranges."""

from collections.abc import Hashable
from dataclasses import replace

from shapeserve.tensors.shapes import Dim, Shape
from shapeserve.tensors.signature import TensorSpec

Axes = tuple[Hashable, ...] | None  # None for an unknown rank


class Dims:
    """Disjoint sets. A name ties dims within one step only: two models' "N" need not be equal."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._ranges: dict[Hashable, Dim] = {}
        self._names: dict[Hashable, str] = {}

    def add(self, step: int, spec: TensorSpec) -> Axes:
        if spec.shape.dims is None or spec.kind != "tensor":
            return None
        axes = []
        for dim in spec.shape.dims:
            key: Hashable = (step, dim.name) if dim.name and not dim.is_fixed else object()
            self._ranges.setdefault(key, dim)
            axes.append(key)
        return tuple(axes)

    def join(self, first: Axes, second: Axes) -> bool:
        """False if no tensor has both shapes."""
        if first is None or second is None:
            return True
        if len(first) != len(second):
            return False
        for a, b in zip(first, second, strict=True):
            a, b = self._root(a), self._root(b)
            if (both := self._ranges[a].intersect(self._ranges[b])) is None:
                return False
            if a != b:
                self._parents[b], self._ranges[a] = a, both
        return True

    def shaped(self, spec: TensorSpec, axes: Axes) -> TensorSpec:
        return spec if axes is None else replace(spec, shape=Shape(map(self._dim, axes)))

    def _dim(self, key: Hashable) -> Dim:
        dim = self._ranges[root := self._root(key)]
        if dim.is_fixed or dim.name is None:
            return replace(dim, name=None)
        if root not in self._names:
            name, number = dim.name, 1
            while name in self._names.values():
                name = f"{dim.name}_{(number := number + 1)}"
            self._names[root] = name
        return replace(dim, name=self._names[root])

    def _root(self, key: Hashable) -> Hashable:
        while key in self._parents:
            key = self._parents[key]
        return key
