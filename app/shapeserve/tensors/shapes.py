"""Static shapes: what is known of a tensor's size before it exists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Dim:
    """The sizes that one axis may have, both ends included. Dims of one name are equal."""

    low: int = 0
    high: int | None = None
    name: str | None = None

    @classmethod
    def fixed(cls, size: int, name: str | None = None) -> "Dim":
        return cls(size, size, name)

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    @property
    def is_unbounded(self) -> bool:
        return self.low == 0 and self.high is None

    @property
    def size(self) -> int:
        """The fixed size, or -1."""
        return self.low if self.is_fixed else -1

    def admits(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)

    def nearest(self, size: int) -> int:
        """The admitted size that is closest to this one."""
        return max(self.low, size if self.high is None else min(size, self.high))

    def intersect(self, other: "Dim") -> "Dim | None":
        """The sizes that both admit, or None if there are none."""
        low = max(self.low, other.low)
        high = min((end for end in (self.high, other.high) if end is not None), default=None)
        return None if high is not None and high < low else Dim(low, high, self.name or other.name)

    def __str__(self) -> str:
        if self.is_fixed:
            return str(self.low)
        if self.is_unbounded:
            return self.name or "-1"
        return f"{self.low}..{'' if self.high is None else self.high}"


@dataclass(frozen=True, slots=True)
class Shape:
    """A tuple of dims, or None when even the rank is unknown."""

    dims: tuple[Dim, ...] | None

    @classmethod
    def of(cls, sizes: Iterable[int]) -> "Shape":
        return cls(tuple(Dim() if size < 0 else Dim.fixed(size) for size in sizes))

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape as users write it, with -1 for each free dim."""
        return None if self.dims is None else tuple(dim.size for dim in self.dims)

    @property
    def is_fixed(self) -> bool:
        return self.dims is not None and all(dim.is_fixed for dim in self.dims)

    def admits(self, sizes: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        return len(sizes) == len(self.dims) and all(map(Dim.admits, self.dims, sizes))

    def __str__(self) -> str:
        return "any shape" if self.dims is None else f"[{', '.join(map(str, self.dims))}]"
