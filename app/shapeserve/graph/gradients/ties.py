"""Give back their own copies to weights that an exporter merged because they were equal."""

from collections import Counter

import onnx

from shapeserve.graph.traverse import all_nodes
from shapeserve.graph.weights import weight_tensors


def untie_weights(model: onnx.ModelProto) -> None:
    """Changes no result, but may add weights: call it before anything lists them.

    Freshly initialised layers are all ones and zeros, so they are merged as a rule.
    """
    graph, weights = model.graph, weight_tensors(model)
    readers = Counter(name for node in all_nodes(graph) for name in node.input)
    outputs = {value.name for value in graph.output}

    def copy(source: str, name: str) -> None:
        weights[name] = graph.initializer.add()
        weights[name].CopyFrom(weights[source])
        weights[name].name = name
        readers[source] -= 1
        if model.ir_version < 4:  # there, every initializer is an input too
            tensor = weights[name]
            graph.input.append(
                onnx.helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims))
            )

    # PyTorch's TorchScript exporter keeps each lost name on an Identity node.
    for node in [n for n in graph.node if n.op_type == "Identity" and n.output[0] not in outputs]:
        if node.input[0] in weights and readers[node.input[0]] > 1:
            copy(node.input[0], node.output[0])
            graph.node.remove(node)
    for node in [n for n in graph.node if n.op_type == "BatchNormalization"]:
        for index, role in (4, "running_var"), (3, "running_mean"):
            shared = node.input[index]
            if shared in weights and readers[shared] > 1:
                node.input[index] = f"{node.output[0]}.{role}"
                copy(shared, node.input[index])
