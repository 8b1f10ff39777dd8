"""Find the values that a graph accepts in an input: table indices, and encoders' categories."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shapeserve.errors import InferenceFailed
from shapeserve.graph.symbolic import Step, Tensor, Tracer
from shapeserve.graph.symbolic.value_rules import SAME_ELEMENTS
from shapeserve.graph.traverse import INDEX_TYPES, RESHAPING
from shapeserve.tensors.signature import Tensors, TensorSpec

_MAX_COLUMNS = 4096
_FIRST_TAG = 1 << 20  # above any index, and exact in a float32
_ENCODERS = {
    "ai.onnx.ml.OneHotEncoder": ("cats_strings", "cats_int64s"),
    "ai.onnx.ml.LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats"),
    "ai.onnx.ml.CategoryMapper": ("cats_strings",),
}
_MOVING = (
    *SAME_ELEMENTS,
    *("Concat", "Gather", "Slice", "Split", "Transpose"),
    *("ai.onnx.ml.ArrayFeatureExtractor", "ai.onnx.ml.Imputer"),
)


class Lookup(NamedTuple):
    input: str
    table: str
    rows: int
    node: str


def find_lookups(tracer: Tracer, inputs: Iterable[TensorSpec]) -> Iterator[Lookup]:
    """Yield each Gather that indexes a weight with an input's unchanged values."""
    tables = tracer.body.constants
    sources = {spec.name: spec.name for spec in inputs if spec.dtype.name in ("int32", "int64")}
    for node in tracer.body.nodes:
        is_cast = node.op == "Cast" and node.attributes["to"] in INDEX_TYPES
        if (is_cast or node.op in (*RESHAPING, "Transpose")) and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op == "Gather" and node.inputs[0] in tables and node.inputs[1] in sources:
            table, indices = node.inputs
            rows = int((tables[table].shape or ())[node.attributes.get("axis", 0)])
            yield Lookup(sources[indices], table, rows, node.name)


def id_counts(lookups: Iterable[Lookup]) -> dict[str, int]:
    """By input: the rows of the smallest table that it indexes."""
    return {each.input: each.rows for each in sorted(lookups, key=lambda each: -each.rows)}


def bad_index(lookups: Iterable[Lookup], feeds: Tensors) -> InferenceFailed | None:
    """The error for an index that is outside its embedding table, if there is one.

    The CPU kernel refuses it but names no input. A GPU kernel returns zeros, or stray memory.
    """
    for name, table, rows, node in lookups:
        indices = feeds.get(name)
        if not isinstance(indices, np.ndarray) or not indices.size or table in feeds:
            continue
        for index in int(indices.min()), int(indices.max()):
            if not -rows <= index < rows:
                return InferenceFailed(
                    f"the model refused these inputs: input {name!r} has the index {index}, "
                    f"and its table takes {-rows} to {rows - 1} (Gather node {node!r})",
                    tensor=name,
                    node=node,
                    operator="Gather",
                )
    return None


class Categories(NamedTuple):
    values: tuple[Any, ...]
    is_strict: bool  # any other value fails the run


def find_categories(
    tracer: Tracer, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, dict[int, Categories]]:
    """The categories by input and column. Traces a unique tag per element to see where it goes."""
    has_scalar = any(math.prod(shape) == 1 for shape in shapes.values())
    wanted = {*_ENCODERS, *["Equal"] * has_scalar}
    if not any(node.op in wanted for node in tracer.body.all_nodes()):
        return {}
    places: list[tuple[str, int]] = []
    inputs = {name: Tensor(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if (count := math.prod(shape)) <= _MAX_COLUMNS:
            tags = np.arange(count).reshape(shape) + _FIRST_TAG + len(places)
            inputs[name] = Tensor(shape, tags, tags.dtype)
            places += [(name, at % math.prod(shape[1:])) for at in range(count)]
    # The tags that may be in each tensor. A node that changes values passes on all that it read.
    reaching: dict[Tensor | None, set[int]] = {t: _tags(t) for t in inputs.values()}
    unchanged: set[Tensor | None] = set(inputs.values())
    found: dict[str, dict[int, Categories]] = {}
    for step in tracer.trace(inputs, _MAX_COLUMNS).steps:
        for tensor, categories in _categories(step):
            if categories.is_strict or tensor in unchanged:
                for name, column in (places[tag] for tag in reaching.get(tensor, ())):
                    earlier = found.setdefault(name, {}).get(column)
                    if earlier is None or not earlier.is_strict:
                        found[name][column] = categories._replace(
                            is_strict=categories.is_strict and tensor in unchanged
                        )
        read = set[int]().union(*(reaching.get(tensor, ()) for tensor in step.inputs))
        moved = [tensor for tensor in step.inputs if reaching.get(tensor)]
        for tensor in step.outputs:
            is_moved = step.node.op in _MOVING and tensor.value is not None
            if is_moved and unchanged.issuperset(moved):
                unchanged.add(tensor)
            reaching[tensor] = read & _tags(tensor) if tensor in unchanged else read
    return found


def _tags(tensor: Tensor) -> set[int]:
    numbers = () if tensor.value is None else tensor.value.ravel().tolist()
    return {int(n) - _FIRST_TAG for n in numbers if isinstance(n, int | float) and math.isfinite(n)}


def _categories(step: Step) -> Iterator[tuple[Tensor | None, Categories]]:
    if step.node.op == "Equal":  # a switch, such as a sampling rate
        given, constant = step.inputs
        value = constant.value if constant and given and given.shape in ((), (1,)) else None
        if value is not None and value.size == 1 and value.dtype.kind == "i" and value < _FIRST_TAG:
            yield given, Categories((value.item(),), False)
    for name in _ENCODERS.get(step.node.op, ()):
        values = tuple(v.decode() if isinstance(v, bytes) else v for v in step.attribute(name, ()))
        is_strict = step.attribute("zeros", 1) == 0
        if len(values) > 1 or (values and is_strict):  # an imputer's only key means "missing"
            yield step.inputs[0], Categories(values, is_strict)
