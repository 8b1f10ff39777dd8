"""Add pooling and the layers after it to a graph, so that one vector a text leaves the engine."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from shapeserve.graph.builder import Builder
from shapeserve.graph.edits import allow_bare_initializers, prune
from shapeserve.graph.traverse import require_standard_opset
from shapeserve.tasks.text.description import Description
from shapeserve.tasks.text.options import Pooling
from shapeserve.tasks.text.sentence_modules import Dense
from shapeserve.tensors.dtypes import Array

RESULT = "shapeserve/result"
LEAST_NORM = 1e-12  # as in torch


def add_head(model: onnx.ModelProto, description: Description) -> None:
    """Leaves `RESULT` as the only output. Each pooling adds an input, made by `pooling_feeds`."""
    allow_bare_initializers(model)
    graph, b = model.graph, Builder("shapeserve/head", model.graph)
    has_axes_input = require_standard_opset(model) >= 18

    def reduce(operator: str, tensor: str) -> str:
        if has_axes_input:
            return b.op(operator, tensor, b.ints([1]))
        return b.op(operator, tensor, axes=[1])

    x, pooled = b.op("Cast", description.output, to=TensorProto.FLOAT), []
    for mode in description.pooling:
        if mode == "max":
            pooled.append(reduce("ReduceMax", b.op("Add", x, _input(mode))))
        else:
            pooled.append(b.op("MatMul", _input(mode), x))
    for mode in set(description.pooling):
        graph.input.append(helper.make_tensor_value_info(_input(mode), TensorProto.FLOAT, None))
    if pooled:
        x = b.op("Flatten", b.op("Concat", *pooled, axis=2))
    for layer in description.layers:
        if isinstance(layer, Dense):
            x = b.op("MatMul", x, b.constant(layer.weight))
            x = x if layer.bias is None else b.op("Add", x, b.constant(layer.bias))
            x = b.op(layer.activation, x)
        else:
            norm = b.op("Max", reduce("ReduceL2", x), b.constant(np.float32(LEAST_NORM)))
            x = b.op("Div", x, norm)
    b.op("Identity", x, output=RESULT)
    graph.node.extend(b.nodes)
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(RESULT, TensorProto.FLOAT, None))
    prune(graph, [RESULT])


def head_alone(description: Description) -> onnx.ModelProto:
    """A graph from the model's own output to `RESULT`."""
    given = helper.make_tensor_value_info(description.output, TensorProto.FLOAT, None)
    graph = helper.make_graph([], "head", [given], [])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    add_head(model, description)
    return model


def pooling_feeds(modes: tuple[Pooling, ...], mask: Array, pooled: Array) -> dict[str, Array]:
    """`mask` marks the real tokens, and `pooled` those among them that count."""
    return {_input(mode): _weights(mode, mask, pooled) for mode in modes}


def _input(mode: Pooling) -> str:
    return f"shapeserve/{mode}"


def _weights(mode: Pooling, mask: Array, pooled: Array) -> Array:
    if mode == "max":
        return np.where(pooled, np.float32(0), np.float32("-inf"))[:, :, None]
    if mode == "cls":
        weights = pooled * (pooled.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = pooled * (pooled[:, ::-1].cumsum(1)[:, ::-1] == 1)
    else:
        weights = pooled * mask.cumsum(1) if mode == "weightedmean" else pooled
    total = weights.sum(1, keepdims=True)
    weights = weights / (np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
    return np.asarray(weights[:, None], np.float32)
