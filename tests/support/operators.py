"""Operator descriptions written from arrays, and a check of them against numpy."""

import json
from dataclasses import dataclass

import numpy as np
import onnx

import shapeserve
from shapeserve.formats.operators import compile_entry

ABSENT = {"format": "RESERVED", "type": "UNDEFINED", "shape": []}
_TYPE_NAMES = {"float32": "float", "float64": "double"}
_ATTRIBUTE_TYPES = {bool: "bool", int: "int", float: "float", str: "string"}
_TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1e-2}


@dataclass
class Given:
    """An input or an expected output, with what a description says beside its shape and dtype."""

    array: np.ndarray
    format: str = "ND"
    is_const: bool = False
    is_fixed: bool = False


def const(values, dtype="int32"):
    return Given(np.array(values, dtype), is_const=True, is_fixed=True)


def fed(values, dtype="int32"):
    """A run-time input, such as axes or sizes, that keeps its own shape fixed."""
    return Given(np.array(values, dtype), is_fixed=True)


def sample(*shape, dtype="float32", seed=0):
    """Both signs where the dtype has them, and no zeros among integers."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        signs = rng.choice([-1, 1], shape) if kind == "i" else 1
        return np.asarray(rng.integers(1, 10, shape) * signs).astype(dtype)
    return np.asarray(2 * rng.standard_normal(shape)).astype(dtype)


def tensor(shape, dtype="float", **keys):
    return {"format": "ND", "shape": list(shape), "type": dtype, **keys}


def entry(op, inputs, outputs, **attributes):
    attr = [{"name": n, "type": _attribute_type(v), "value": v} for n, v in attributes.items()]
    return {"op": op, "input_desc": inputs, "output_desc": outputs, "attr": attr}


def text(*entries):
    return json.dumps(entries, indent=1).encode()


def build(data, name=None):
    """The one way from a description to a model in these tests."""
    model = compile_entry(data, name)
    ports = (*model.graph.input, *model.graph.output)
    if all(port.type.tensor_type.HasField("shape") for port in ports):
        onnx.checker.check_model(model, full_check=True)
    return shapeserve.Model().build(model.SerializeToString())


def check(op, inputs, expected, styles=("fixed", "free", "rankless"), **attributes):
    """Describe the call with fixed dims, free dims and unknown ranks; each must give `expected`."""
    inputs = [None if item is None else _given(item) for item in inputs]
    outputs = [_given(item) for item in (expected if isinstance(expected, list) else [expected])]
    feeds = {f"input_{i}": x.array for i, x in enumerate(inputs) if x and not x.is_const}
    for style in styles:
        sides = ([_describe(item, style) for item in side] for side in (inputs, outputs))
        results = build(text(entry(op, *sides, **attributes))).run(feeds)
        assert list(results) == [f"output_{index}" for index in range(len(outputs))]
        for result, output in zip(results.values(), outputs, strict=True):
            _assert_same(result, output.array, f"{op} with {style} shapes")


def _assert_same(result, expected, label):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), label
    if tolerance := _TOLERANCES.get(expected.dtype.name):
        wide = (array.astype(np.float64) for array in (result, expected))
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(result, expected, err_msg=label)


def _given(item):
    return item if isinstance(item, Given) else Given(np.asarray(item))


def _describe(item, style):
    if item is None:
        return ABSENT
    array = item.array
    dtype = _TYPE_NAMES.get(array.dtype.name, array.dtype.name)
    described = tensor(array.shape, dtype, format=item.format)
    if item.is_const:
        return described | {"is_const": True, "const_value": array.ravel().tolist()}
    if item.is_fixed or style == "fixed":
        return described
    if style == "free":
        return described | {"shape": [-1] * array.ndim, "shape_range": [[0, -1]] * array.ndim}
    return described | {"shape": [-2]}


def _attribute_type(value):
    if isinstance(value, list):
        return f"list_{_attribute_type(value[0] if value else 0)}"
    return _ATTRIBUTE_TYPES[type(value)]
