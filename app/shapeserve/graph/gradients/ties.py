"""Give back their own copies to weights that an exporter merged because they were equal."""

import math
from collections import Counter

import onnx
from onnx import TensorProto, helper

from shapeserve.graph.gradients.parameters import Roles, is_uniform
from shapeserve.graph.traverse import all_nodes
from shapeserve.graph.weights import weight_tensors


def untie_weights(model: onnx.ModelProto) -> None:
    """Changes no result, but may add weights: call it before anything lists them.

    Untrained normalisation layers and biases are all ones and zeros, so they are merged as a rule.
    """
    _restore_aliases(model)
    weights = {name: t for name, t in weight_tensors(model).items() if not t.external_data}
    roles = Roles(model, weights)
    merged = set(roles.statistics) | {n for n in roles.parameters if _is_untrained(weights[n])}
    taken = {
        *weight_tensors(model),
        *(name for node in all_nodes(model.graph) for name in node.output),
    }
    uses: Counter[str] = Counter()
    for node in model.graph.node:
        for index, name in enumerate(node.input):
            uses[name] += 1
            if name in merged and uses[name] > 1:
                while f"{name}.{uses[name]}" in taken:
                    uses[name] += 1
                node.input[index] = f"{name}.{uses[name]}"
                _add_copy(model, weights[name], node.input[index])


def _restore_aliases(model: onnx.ModelProto) -> None:
    """PyTorch's TorchScript exporter keeps each merged weight's name, on an Identity node."""
    graph, weights = model.graph, weight_tensors(model)
    readers = Counter(name for node in all_nodes(graph) for name in node.input)
    outputs = {value.name for value in graph.output}
    for node in [n for n in graph.node if n.op_type == "Identity" and n.output[0] not in outputs]:
        source, alias = node.input[0], node.output[0]
        if source in weights and readers[source] > 1:
            weights[alias] = _add_copy(model, weights[source], alias)
            readers[source] -= 1
            graph.node.remove(node)


def _is_untrained(tensor: TensorProto) -> bool:
    """A matrix with several uses may be shared on purpose, but hardly a vector of one value."""
    return max(tensor.dims) == math.prod(tensor.dims) > 1 and is_uniform(tensor)


def _add_copy(model: onnx.ModelProto, tensor: TensorProto, name: str) -> TensorProto:
    copy = model.graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
    if model.ir_version < 4:  # there, every initializer is an input too
        model.graph.input.append(
            helper.make_tensor_value_info(name, copy.data_type, list(copy.dims))
        )
    return copy
