"""ONNX's own operator cases, as its package generates them, and plain ONNX Runtime's answers."""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.support.graphs import plain_session

# A random operator may give the expected values once, by luck.
_RUNS = 8


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: bytes
    feeds: dict
    results: dict  # plain ONNX Runtime's
    passes: bool  # whether those are what ONNX expects

    @property
    def takes_tensors(self):
        return all(isinstance(value, np.ndarray) for value in self.feeds.values())

    @property
    def gives_tensors(self):
        return all(isinstance(value, np.ndarray) for value in self.results.values())


@cache
def generated_node_cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def runnable_node_cases():
    """Those that plain ONNX Runtime runs, with the model and the data untouched."""
    for case in generated_node_cases():
        [(inputs, expected)] = case.data_sets
        model = case.model.SerializeToString()
        names = [value.name for value in case.model.graph.input]
        feeds = dict(zip(names, _as_values(inputs), strict=False))
        try:
            session = plain_session(model)
            runs = [session.run(None, feeds) for _ in range(_RUNS)]
        except Exception:  # the engine lacks the opset, the operator or the type
            continue
        passes = not any(
            difference(run, _as_values(expected), case.rtol, case.atol) for run in runs
        )
        results = dict(zip([o.name for o in session.get_outputs()], runs[0], strict=True))
        yield NodeCase(case.name, model, feeds, results, passes)


def _as_values(item):
    if isinstance(item, list | tuple):
        return [_as_values(inner) for inner in item]
    if isinstance(item, onnx.TensorProto):
        item = numpy_helper.to_array(item)
    if item is None:
        return None
    array = np.asarray(item)
    return array.astype(object) if array.dtype.kind == "U" else array


def difference(got, expected, rtol=0, atol=0):
    """How two tensors, sequences or absent optionals differ; None if they do not."""
    if type(got) is not type(expected):
        return f"{type(got).__name__} for {type(expected).__name__}"
    if isinstance(expected, list):
        if len(got) != len(expected):
            return f"{len(got)} items for {len(expected)}"
        found = (difference(*pair, rtol, atol) for pair in zip(got, expected, strict=True))
        return next(filter(None, found), None)
    if expected is None:
        return None
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype} {got.shape} for {expected.dtype} {expected.shape}"
    if expected.dtype.kind == "f":
        same = np.isclose(got.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
    else:
        same = np.asarray(got == expected)
    return None if same.all() else f"{got[~same][:4]} for {expected[~same][:4]}"
