"""What a graph says of the columns that it takes: their names, categories and missing markers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import onnx
from onnx import numpy_helper

from shapeserve.graph.traverse import attribute, integer_constants
from shapeserve.tensors.signature import Signature

Place: TypeAlias = tuple[str, int]  # an input, and a position on its last axis

NAME_KEYS = ("feature_names", "feature_names_in_", "columns")
_ML = "ai.onnx.ml"
_KEEP_COLUMNS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# How skl2onnx spells the category of an encoder that was fitted on missing values.
_MISSING_CATEGORIES = ("nan", "None", "<NA>")
_TREES = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
_BY_CATEGORY = (b"BRANCH_EQ", b"BRANCH_NEQ", 4, 5, 6)  # TreeEnsemble numbers them, and has MEMBER
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_MAX_WIDTH = 1 << 16


@dataclass(frozen=True)
class ColumnUse:
    marker: str | int | None = None  # the value that the graph takes for a missing one
    categories: frozenset[str] = frozenset()
    refuses_unknown: bool = False
    refuses_missing: bool = False  # its category "None" may be a word, or stand for no value
    takes_codes: bool = False  # a tree reads it as a category's number, and not as its value


@dataclass(frozen=True)
class ColumnFacts:
    names: tuple[str, ...] = ()  # from the file's metadata
    uses: Mapping[Place, ColumnUse] = field(default_factory=dict)


def read_columns(model: onnx.ModelProto, signature: Signature) -> ColumnFacts:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    names = next((_names(metadata[key]) for key in NAME_KEYS if key in metadata), ())
    if not any(node.domain == _ML for node in model.graph.node):
        return ColumnFacts(names)
    return ColumnFacts(names, _uses(model.graph, signature))


def _names(text: str | bytes) -> tuple[str, ...]:
    if isinstance(text, bytes):  # as protobuf gives what is not UTF-8
        return ()
    try:
        listed = json.loads(text)
    except (ValueError, RecursionError):
        listed = [name.strip() for name in text.split(",")]
    is_names = isinstance(listed, list) and all(isinstance(name, str) for name in listed)
    return tuple(listed) if is_names else ()


def _uses(graph: onnx.GraphProto, signature: Signature) -> dict[Place, ColumnUse]:
    uses: dict[Place, ColumnUse] = {}
    tests = _tests_for_missing(graph)
    for node, places in _readers(graph, signature):
        if node.op_type in _TREES:
            for place in (places[at] for at in _categorical(node) if at < len(places)):
                uses[place] = replace(uses.get(place, ColumnUse()), takes_codes=True)
            continue
        categories = _texts(node, "cats_strings") or _texts(node, "keys_strings")
        for place in places:
            use = uses.get(place, ColumnUse())
            if node.op_type == "Imputer" and attribute(node, "imputed_value_int64s"):
                uses[place] = replace(use, marker=attribute(node, "replaced_value_int64", 0))
            elif len(categories) == 1 and node.output[0] in tests:
                uses[place] = replace(use, marker=categories[0])
            elif categories:
                # An encoder sorts its categories, and puts the missing one last.
                has_own = categories[-1] in _MISSING_CATEGORIES and "" not in categories
                has_own &= use.marker is None
                is_unclear = has_own and categories[-1] == max(categories) == "None"
                uses[place] = replace(
                    use,
                    marker=categories[-1] if has_own and not is_unclear else use.marker,
                    categories=use.categories.union(categories),
                    refuses_unknown=use.refuses_unknown or attribute(node, "zeros", 1) == 0,
                    refuses_missing=use.refuses_missing or is_unclear,
                )
    return uses


def _categorical(trees: onnx.NodeProto) -> set[int]:
    modes = attribute(trees, "nodes_modes", ())
    modes = numpy_helper.to_array(modes).tolist() if isinstance(modes, onnx.TensorProto) else modes
    nodes = zip(attribute(trees, "nodes_featureids", ()), modes, strict=False)
    return {feature for feature, mode in nodes if mode in _BY_CATEGORY}


def _tests_for_missing(graph: onnx.GraphProto) -> set[str]:
    """A text imputer is a `Where`, on whether a `LabelEncoder` found the marker."""
    casts = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Cast"}
    return {casts.get(node.input[0], "") for node in graph.node if node.op_type == "Where"}


def _readers(
    graph: onnx.GraphProto, signature: Signature
) -> Iterator[tuple[onnx.NodeProto, Sequence[Place]]]:
    """Each encoder, imputer and tree ensemble, with the columns that reach it unchanged."""
    known: dict[str, Sequence[Place]] = {}
    for spec in signature.main_inputs:
        sizes = spec.shape.sizes or ()
        width = sizes[1] if len(sizes) == 2 else int(len(sizes) == 1)
        if 0 < width <= _MAX_WIDTH:
            known[spec.name] = [(spec.name, at) for at in range(width)]
    integers = integer_constants(graph)
    for node in graph.node:
        source = node.input[2 if node.op_type == "Where" else 0] if node.input else ""
        if (places := known.get(source)) is None:
            continue
        if node.op_type in ("OneHotEncoder", "LabelEncoder", "Imputer", *_TREES):
            yield node, places
        elif node.op_type in (*_KEEP_COLUMNS, "Where") or _is_cast_to_float(node):
            known[node.output[0]] = places
        elif (taken := _across_columns(node, known, integers)) and len(taken) <= _MAX_WIDTH:
            known[node.output[0]] = taken


def _is_cast_to_float(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") in _FLOATS


def _across_columns(
    node: onnx.NodeProto, known: Mapping[str, Sequence[Place]], integers: Mapping[str, list[int]]
) -> list[Place] | None:
    if node.op_type != "ArrayFeatureExtractor" and attribute(node, "axis") not in (1, -1):
        return None
    if node.op_type == "Concat" and all(name in known for name in node.input):
        return [place for name in node.input for place in known[name]]
    if node.op_type in ("Gather", "ArrayFeatureExtractor") and node.input[1] in integers:
        places, indices = known[node.input[0]], integers[node.input[1]]
        if all(-len(places) <= at < len(places) for at in indices):
            return [places[at] for at in indices]
    return None


def _texts(node: onnx.NodeProto, name: str) -> list[str]:
    return [text.decode(errors="replace") for text in attribute(node, name, ())]
