"""A model's inputs and outputs, and the check that a request fits them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, TypeAlias

from shapeserve.errors import (
    InvalidRequest,
    InvalidValue,
    MissingInput,
    UnknownTensor,
    listing,
    quote,
    suggest,
    wrong_shape,
)
from shapeserve.tensors.convert import from_lists, to_array
from shapeserve.tensors.dtypes import Array, DType
from shapeserve.tensors.selected_rows import SelectedRows
from shapeserve.tensors.shapes import Dim, Shape

# An array; a list for a sequence; a dict for a map; None for an absent optional.
Value: TypeAlias = Any
Tensors: TypeAlias = dict[str, Value]

_REMEMBERED_SHAPES = 256


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One input or output. `dtype` and `shape` describe the items of a sequence or a map."""

    name: str
    dtype: DType
    shape: Shape
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    key_dtype: DType | None = None  # of a map
    optional: bool = False  # may be left out
    has_default: bool = False  # an initializer supplies its default
    labels: tuple[str, ...] | tuple[int, ...] | None = None  # of the last axis

    def __str__(self) -> str:
        kind = "" if self.kind == "tensor" else f"{self.kind} of "
        return f"{self.name}  {kind}{self.dtype} {self.shape}"

    def convert(self, data: object) -> Value:
        """The caller's data in the form and dtype that the engine takes."""
        if self.kind == "tensor":
            if isinstance(data, SelectedRows):
                check_shape(self.name, self.shape, data.dense_shape)
                return data.astype(self.dtype, self.name).to_dense()
            return to_array(data, self.dtype, self.name)
        if self.kind == "sequence":
            if not isinstance(data, list | tuple):
                self.refuse("a list of tensors", data)
            return [to_array(item, self.dtype, f"{self.name}[{i}]") for i, item in enumerate(data)]
        if not isinstance(data, dict) or not data or self.key_dtype is None:
            self.refuse("a map with at least one entry", data)
        keys = from_lists(list(data), self.key_dtype, self.name)
        values = from_lists(list(data.values()), self.dtype, self.name)
        if keys.ndim != 1 or values.ndim != 1:
            self.refuse("a map of single values", data)
        return dict(zip(keys.tolist(), values.tolist(), strict=True))

    def refuse(self, expected: str, got: object) -> NoReturn:
        message = f"input {self.name!r}: expected {expected}, got {quote(got)}"
        raise InvalidValue(message, tensor=self.name)

    def check(self, value: Value) -> None:
        # Like ONNX Runtime, take a sequence's items in any shape, whatever the file declares.
        if self.kind == "tensor":
            check_shape(self.name, self.shape, value.shape)


Labels: TypeAlias = Mapping[str, Sequence[str] | Sequence[int]]  # of classes, by output


class Signature:
    """Input and output specs, in the model's order. Input dims that share a name must be equal."""

    def __init__(
        self, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec], static_batch: int = 1
    ) -> None:
        self.static_batch = static_batch  # the batch size that a static export fixed
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        # Inputs with an initializer are usually weights, and not meant to be fed.
        self.main_inputs = [spec for spec in self.inputs.values() if not spec.has_default]
        self._required = [spec.name for spec in self.inputs.values() if not spec.optional]
        self._tied = [places for places in self.named_dims().values() if len(places) > 1]
        self._takes_tensors = all(spec.kind == "tensor" for spec in self.inputs.values())
        self._accepted: set[tuple[object, ...]] = set()  # shapes that have passed `check`

    def named_dims(self) -> dict[str, list[tuple[str, int]]]:
        """The (input, axis) positions of each dim name."""
        places: dict[str, list[tuple[str, int]]] = {}
        for spec in self.inputs.values():
            for axis, dim in enumerate(spec.shape.dims or ()):
                if dim.name and spec.kind == "tensor":
                    places.setdefault(dim.name, []).append((spec.name, axis))
        return places

    def labels(self, given: Labels) -> Labels:
        """By output: those that are `given`, or else the graph's own."""
        return {**{name: p.labels for name, p in self.outputs.items() if p.labels}, **given}

    def shapes(self) -> dict[str, Shape]:
        return {spec.name: spec.shape for spec in self.inputs.values()}

    def with_shapes(self, shapes: Mapping[str, Shape]) -> "Signature":
        """A copy with new shapes for some of the inputs."""
        inputs = (replace(p, shape=shapes.get(p.name, p.shape)) for p in self.inputs.values())
        return Signature(inputs, self.outputs.values(), self.static_batch)

    def opens_batch(self, name: str, shape: Shape) -> bool:
        """Whether `shape` changes the batch size of an input that was exported with a fixed one."""
        own = self.inputs[name].shape
        return bool(shape.dims and own.dims) and own[0] == self.static_batch != shape[0]

    def dim(self, tensor: str, axis: int) -> Dim:
        return (self.inputs[tensor].shape.dims or ())[axis]

    def input(self, name: str) -> TensorSpec:
        try:
            return self.inputs[name]
        except (KeyError, TypeError):
            raise _unknown("input", name, self.inputs) from None

    def output(self, name: str) -> TensorSpec:
        try:
            return self.outputs[name]
        except (KeyError, TypeError):
            raise _unknown("output", name, self.outputs) from None

    def only_input(self) -> TensorSpec:
        """The input that a bare tensor is meant for."""
        required = [spec for spec in self.main_inputs if not spec.optional] or self.main_inputs
        if len(required) != 1:
            names = listing([spec.name for spec in self.main_inputs])
            raise InvalidRequest(f"give each tensor its name; the inputs are {names}")
        return required[0]

    def select_outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if not names:
            return tuple(self.outputs)
        return tuple(dict.fromkeys(self.output(name).name for name in names))

    def convert(self, data: Mapping[str, object]) -> Tensors:
        specs = [self.input(name) for name in data]
        return {
            spec.name: spec.convert(data[spec.name])
            for spec in specs
            if not (spec.optional and data[spec.name] is None)
        }

    def check(self, feeds: Tensors) -> None:
        """Raise unless these converted feeds are complete and their shapes fit."""
        if not self._takes_tensors:
            self._check_afresh(feeds)
            return
        shapes = tuple(feeds)
        for array in feeds.values():
            shapes += (array.shape,)
        if shapes not in self._accepted:
            self._check_afresh(feeds)
            if len(self._accepted) >= _REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(shapes)

    def _check_afresh(self, feeds: Tensors) -> None:
        for name in self._required:
            if name not in feeds:
                missing = [name for name in self._required if name not in feeds]
                noun = "input" if len(missing) == 1 else "inputs"
                raise MissingInput(f"missing {noun} {listing(missing)}", tensor=name)
        for name, value in feeds.items():
            self.inputs[name].check(value)
        for places in self._tied:
            self._check_equal([place for place in places if place[0] in feeds], feeds)

    def _check_equal(self, places: list[tuple[str, int]], feeds: Mapping[str, Array]) -> None:
        sizes = [feeds[tensor].shape[axis] for tensor, axis in places]
        for (tensor, axis), size in zip(places, sizes, strict=True):
            if size != sizes[0]:
                first, first_axis = places[0]
                name = self.dim(tensor, axis).name
                hint = (
                    f"it shares the dim {name!r} with input {first!r}, axis {first_axis} "
                    "(if the two need not be equal, give them different dim_names)"
                )
                problem = f"expected {sizes[0]}, got {size}"
                raise wrong_shape(tensor, problem, sizes[0], size, axis=axis, hint=hint)


def check_shape(tensor: str, shape: Shape, sizes: tuple[int, ...]) -> None:
    dims = shape.dims
    if dims is None:
        return
    if len(sizes) != len(dims):
        problem = (
            f"expected rank {len(dims)} with shape {shape}, "
            f"got rank {len(sizes)} with shape {list(sizes)}"
        )
        raise wrong_shape(tensor, problem, shape, list(sizes), hint=_likely_mistake(shape, sizes))
    for axis, dim in enumerate(dims):
        if not dim.admits(sizes[axis]):
            problem, hint = f"expected {dim}, got {sizes[axis]}", _likely_mistake(shape, sizes)
            raise wrong_shape(tensor, problem, dim, sizes[axis], axis=axis, hint=hint)


def _likely_mistake(shape: Shape, sizes: tuple[int, ...]) -> str | None:
    dims = shape.dims or ()
    unbatched = len(sizes) == len(dims) - 1
    batch = (dims[0].nearest(1), *sizes) if unbatched else sizes
    if unbatched and shape.is_compatible_with(batch):
        return f"the batch axis seems to be missing: send shape {list(batch)}"
    if len(sizes) == len(dims) + 1 and sizes[0] == 1 and shape.is_compatible_with(sizes[1:]):
        return f"there is one axis too many: send shape {list(sizes[1:])}"
    if unbatched and sizes and dims[-1].size == 1 and shape.is_compatible_with([*sizes, 1]):
        return f"each row is a list of one value: send shape {[*sizes, 1]}"
    if len(sizes) == len(dims) > 1 and dims[0].size == 1 and sizes[0] > 1:
        one_row = shape.is_compatible_with([1, *sizes[1:]])
        return "send one row at a time, or resize axis 0 to -1" if one_row else None
    if len(batch) < 3:
        return None
    layouts = {
        ("last", "first"): (batch[0], batch[-1], *batch[1:-1]),
        ("first", "last"): (batch[0], *batch[2:], batch[1]),
    }
    for (sent, wanted), moved in layouts.items():
        if shape.is_compatible_with(moved):
            also = ", add the batch axis" if unbatched else ""
            return (
                f"the data seems to be channels {sent} and the model takes channels {wanted}: "
                f"transpose it{also} and send shape {list(moved)}"
            )
    return None


def _unknown(what: str, name: str, known: Collection[str]) -> UnknownTensor:
    hint = suggest(name, known, f"{what}s")
    return UnknownTensor(f"unknown {what} {quote(name)}", hint=hint, tensor=str(name)[:200])
