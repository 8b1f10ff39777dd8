"""A model's outputs for a table's rows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shapeserve.errors import InferenceFailed, InvalidRequest, TooLarge
from shapeserve.tasks.tables.table import MAX_COLUMNS
from shapeserve.tensors.dtypes import Array, widen
from shapeserve.tensors.signature import Labels, Signature, Tensors


@dataclass(frozen=True)
class Results:
    arrays: Mapping[str, Array]  # each has a value, a vector or a tensor for each row
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of vectors' elements

    @classmethod
    def of(cls, outputs: Tensors, rows: int, signature: Signature, labels: Labels) -> "Results":
        arrays, own = {}, {}
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and rows == value.size == 1 and not value.ndim:
                value = value.reshape(1)
            sizes = signature.outputs[name].shape.sizes or ()
            # A fixed axis holds no rows, even where it has as many places as the table has rows.
            is_fixed = sizes[:1] == (rows,) and rows > 1 and _takes_any_rows(signature)
            if not isinstance(value, np.ndarray) or value.shape[:1] != (rows,) or is_fixed:
                raise InvalidRequest(
                    f"output {name!r} has not one value for each row of the table",
                    hint="ask for the other outputs only, or send tensors",
                    tensor=name,
                )
            if value.ndim == 2 and 0 < value.shape[1] == len(labels.get(name, ())):
                own[name] = distinct(labels[name])
            elif value.shape[1:] == (1,) and sizes[1:] != (-1,):
                value = value[:, 0]
            arrays[name] = widen(value)
        _refuse_empty_scores(arrays)
        return cls(arrays, own)

    @classmethod
    def joined(cls, parts: Sequence["Results"]) -> "Results":
        for name in (first := parts[0]).arrays:
            if len({part.arrays[name].shape[1:] for part in parts}) > 1:
                raise uneven(name)
        arrays = {name: np.concatenate([p.arrays[name] for p in parts]) for name in first.arrays}
        return cls(arrays, first.labels)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def row_size(self) -> int:
        return max(1, sum(array[:1].size for array in self.arrays.values()))

    def __getitem__(self, rows: slice) -> "Results":
        return replace(self, arrays={name: array[rows] for name, array in self.arrays.items()})

    def columns(self) -> Iterator[tuple[str, Array]]:
        """Named `OUTPUT`, `OUTPUT.LABEL` or `OUTPUT.INDEX`."""
        if self.row_size > MAX_COLUMNS:
            raise TooLarge(
                f"the outputs would make {self.row_size} columns, and the limit is {MAX_COLUMNS}",
                hint="ask for fewer outputs, or for JSON",
                limit=MAX_COLUMNS,
            )
        for name, array in self.arrays.items():
            if name in self.labels:
                names = [f"{name}.{label}" for label in self.labels[name]]
            else:
                names = [".".join([name, *map(str, at)]) for at in np.ndindex(array.shape[1:])]
            flat = np.ascontiguousarray(array.reshape(len(array), len(names)).T)
            yield from zip(names, flat, strict=True)


def _takes_any_rows(signature: Signature) -> bool:
    return all(not spec.shape.dims[0].is_fixed for spec in signature.main_inputs if spec.shape.dims)


def _refuse_empty_scores(arrays: Mapping[str, Array]) -> None:
    """A classifier that cannot take a missing number still gives a label: its first."""
    label = next((name for name, a in arrays.items() if a.ndim == 1 and a.dtype.kind != "f"), None)
    for name, scores in arrays.items() if label else ():
        is_vector = scores.ndim == 2 and scores.shape[1] > 1 and scores.dtype.kind == "f"
        if is_vector and np.isnan(scores[:, 0]).any() and (empty := np.isnan(scores).all(1)).any():
            place = f" for row {empty.argmax()}" if len(scores) > 1 else ""
            raise InferenceFailed(
                f"output {name!r} is NaN{place}, so {label!r} means nothing",
                hint="the model may take no missing number: fill it in",
                tensor=name,
            )


def uneven(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"output {name!r} has another shape for some rows, so it makes no columns",
        hint="ask for the other outputs only",
        tensor=name,
    )


def distinct(labels: Sequence[str] | Sequence[int]) -> list[str]:
    """As keys. A label that several classes share gets each one's index, as in `crane#517`."""
    names = [*map(str, labels)]
    if len(set(names)) == len(names):
        return names
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{at}" for at, name in enumerate(names)]
