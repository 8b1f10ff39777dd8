"""Run a graph's matrix products in int8, with a scale for each row, so that rows stay independent.

Weights have a scale for each column. A few channels of a transformer are far larger than the rest,
and would take a row's whole range, so part of their size moves into the weights, as in SmoothQuant.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import (
    allow_bare_initializers,
    drop_constants,
    drop_where,
    prune,
    sort_nodes,
)
from shapeserve.graph.traverse import (
    attribute,
    constants,
    copy_model,
    require_standard_opset,
    standard_nodes,
)
from shapeserve.tensors.dtypes import Array

_CONTRIB = "com.microsoft"
_LEAST_OPSET, _LEAST_WIDTH = 11, 64
_SMOOTHING = 0.65
_STEPS, _ZERO = 127, 128
_MIXING = ("MatMul", "Gemm", "Conv", "Gather", "LSTM", "GRU", "RNN", "LayerNormalization")


class Measured(NamedTuple):
    """Against float32."""

    samples: str  # what it was measured on
    error: float
    least_cosine: float | None
    agreement: float | None
    speedup: float


@dataclass(frozen=True, eq=False)
class Int8:
    peaks: Mapping[str, Array]  # by weight: the largest value in each channel of its input
    weight_steps: int
    measured: Measured | None = None


class Product(NamedTuple):
    node: onnx.NodeProto
    weight: str
    tensor: TensorProto
    is_transposed: bool

    def matrix(self, data_dir: Path | None) -> Array:
        weight = numpy_helper.to_array(self.tensor, str(data_dir or ""))
        return weight.T if self.is_transposed else weight


def find_products(model: onnx.ModelProto) -> list[Product]:
    """Those of a tensor and a large float32 weight, apart from a first layer.

    The caller's own features may differ in size by any factor, and the small ones would be lost.
    """
    allow_bare_initializers(model)
    sort_nodes(graph := model.graph)
    fed = {value.name for value in graph.input}
    weights = {name: (name, tensor, False) for name, tensor in constants(graph) if name not in fed}
    products, mixed = [], set[str]()
    for node in graph.node:
        if node.op_type in _MIXING or not mixed.isdisjoint(node.input):
            mixed.update(node.output)
    for node in standard_nodes(graph.node, ["Identity", "Transpose", "MatMul", "Gemm"]):
        if (found := weights.get(node.input[node.op_type in ("MatMul", "Gemm")])) is None:
            continue
        name, tensor, is_transposed = found
        if len(tensor.dims) != 2 or tensor.data_type != TensorProto.FLOAT:
            continue
        if node.op_type in ("Identity", "Transpose"):
            swaps = node.op_type == "Transpose" and attribute(node, "perm") != [0, 1]
            weights[node.output[0]] = node.output[0], tensor, is_transposed != swaps
        elif node.input[0] in mixed and min(tensor.dims) >= _LEAST_WIDTH and _is_plain(node):
            products.append(
                Product(node, name, tensor, is_transposed != attribute(node, "transB", 0))
            )
    return products if require_standard_opset(model) >= _LEAST_OPSET else []


def _is_plain(node: onnx.NodeProto) -> bool:
    factors = attribute(node, "alpha", 1), attribute(node, "beta", 1)
    return factors == (1, 1) and not attribute(node, "transA")


def multiply_in_int8(model: onnx.ModelProto, data_dir: Path | None, int8: Int8) -> onnx.ModelProto:
    """A copy, with the products rewritten whose weights have peaks."""
    model, peaks = copy_model(model), int8.peaks
    by_input = defaultdict[str, list[Product]](list)
    for product in find_products(model):
        if product.weight in peaks:
            by_input[product.node.input[0]].append(product)
    graph, has_axes_input = model.graph, require_standard_opset(model) >= 18
    b, replaced = Builder("shapeserve/int8", graph), set[str]()
    one, zero = b.constant(np.float32(1)), b.constant(np.uint8(_ZERO))

    def reduce(operator: str, x: str) -> str:
        return b.op(operator, x, b.ints([-1])) if has_axes_input else b.op(operator, x, axes=[-1])

    for x, products in by_input.items():
        matrices = [product.matrix(data_dir) for product in products]
        if (moved := _smoothing(peaks[products[0].weight], matrices)) is not None:
            x = b.op("Mul", x, b.constant(1 / moved))
            matrices = [matrix * moved[:, None] for matrix in matrices]
        sizes = b.op("Abs", x)
        # A maximum may skip a NaN, and an integer cannot hold one, so the mean carries it on.
        least = b.op("Mul", reduce("ReduceMean", sizes), b.constant(np.float32(0)))
        least = b.op("Add", least, b.constant(np.float32(1e-30)))
        step = b.op("Mul", reduce("ReduceMax", sizes), b.constant(np.float32(1 / _STEPS)))
        step = b.op("Add", step, least)
        rows = b.op("QuantizeLinear", b.op("Mul", x, b.op("Reciprocal", step)), one, zero)
        for (node, *_), matrix in zip(products, matrices, strict=True):
            scale = np.maximum(np.abs(matrix).max(0) / int8.weight_steps, np.float32(1e-30))
            weight = b.constant(np.rint(matrix / scale).astype(np.int8))
            y = b.op("MatMulIntegerToFloat", rows, weight, one, b.constant(scale), zero)
            b.nodes[-1].domain, b.nodes[-1].name = _CONTRIB, node.name
            if bias := "".join(node.input[2:]):
                b.op("Add", b.op("Mul", y, step), bias, output=node.output[0])
            else:
                b.op("Mul", y, step, output=node.output[0])
            replaced.add(node.output[0])
    drop_where(graph.node, lambda node: not replaced.isdisjoint(node.output))
    graph.node.extend(b.nodes)
    sort_nodes(graph)
    needed = prune(graph, [output.name for output in graph.output])
    drop_constants(
        graph, {t.name for t in graph.initializer} - needed - {i.name for i in graph.input}
    )
    if all(opset.domain != _CONTRIB for opset in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    return model


def _smoothing(peaks: Array, matrices: list[Array]) -> Array | None:
    """What each channel is divided by. A wide, sparse input, as after a GELU, gains nothing."""
    if len(peaks) != len(matrices[0]) or len(peaks) > sum(matrix.shape[1] for matrix in matrices):
        return None
    of_weights = np.max([np.abs(matrix).max(1) for matrix in matrices], 0)
    # A channel that was quiet in the samples may not be in other inputs.
    of_inputs = np.maximum(peaks, np.median(peaks))
    with np.errstate(all="ignore"):
        moved = of_inputs**_SMOOTHING / np.maximum(of_weights, 1e-5) ** (1 - _SMOOTHING)
    return np.asarray(moved, np.float32) if np.isfinite(moved).all() and moved.all() else None
