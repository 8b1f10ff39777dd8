"""Prepare a graph for training: untie weights and make them inputs, upgrade it, fix its shapes."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import onnx
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter

from shapeserve.engine import Engine
from shapeserve.errors import InvalidModel, ShapeMismatch
from shapeserve.graph.edits import (
    drop_constants,
    drop_inputs,
    set_input_shapes,
    sort_nodes,
    supply_locale,
    unzip_maps,
)
from shapeserve.graph.gradients.parameters import Roles, is_uniform
from shapeserve.graph.traverse import all_graphs, all_nodes, copy_model, require_standard_opset
from shapeserve.graph.weights import note_parted, weight_tensors
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature

# The first opset in which a scatter can add and every reduction takes its axes as an input.
_OPSET = 18
_IR_VERSION = 8
# None stands for a size that depends on the data.
Sizes: TypeAlias = tuple[int | None, ...]

# Stand-ins for scikit-learn's preprocessing operators, which have no shape inference.
_SHAPE_KEEPERS: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("Scaler", "Normalizer"), ("Cast", {"to": TensorProto.FLOAT})),
    **dict.fromkeys(("Imputer", "Binarizer"), ("Identity", {})),
}


def tidy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline functions, sort nodes, and drop inputs that have initializers. Consumes `model`."""
    supply_locale(model)
    unzip_maps(model)
    if model.functions:
        model = inliner.inline_local_functions(model)
    graph = model.graph
    model.ir_version = max(model.ir_version, _IR_VERSION)
    sort_nodes(graph)
    drop_inputs(graph, {tensor.name for tensor in graph.initializer})
    for node in all_nodes(graph):
        if node.op_type == "Dropout":
            del node.input[2:]  # its training switch
    return model


def lift_weights(
    model: onnx.ModelProto, names: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Turn these weights into inputs. Returns the model and their values, and consumes `model`."""
    tensors = {name: t for name, t in weight_tensors(model).items() if name in names}
    values = {name: numpy_helper.to_array(tensor).copy() for name, tensor in tensors.items()}
    inputs = [helper.make_tensor_value_info(n, t.data_type, t.dims) for n, t in tensors.items()]
    for graph in list(all_graphs(model.graph)):
        drop_constants(graph, values)
        del graph.value_info[:]
    model.graph.input.extend(inputs)
    # A protobuf message frees no memory while it lives, so continue with a new one.
    return _upgraded(onnx.load_from_string(model.SerializeToString())), values


def embed_weights(model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    """Turn lifted weights back into initializers."""
    graph = model.graph
    drop_inputs(graph, weights)
    graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = require_standard_opset(model)
    if opset >= _OPSET:
        return model
    # The converter checks shapes that the engine lets pass, such as a size of -1.
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.Clear()
    try:
        upgraded = version_converter.convert_version(model, _OPSET)
    except Exception as error:  # the converter's exceptions have no narrower base class
        reason = str(error).strip().rpartition("failed: ")[2]
        raise InvalidModel(
            f"training needs opset {_OPSET}, and this opset {opset} model does not convert: "
            f"{reason}",
            hint=f"export it at opset {_OPSET} or later",
        ) from error
    del upgraded.graph.value_info[:]
    return upgraded


def untie_weights(model: onnx.ModelProto) -> None:
    """Give separate copies to weights that an exporter merged because they were equal.

    Untrained normalisation layers and biases are all ones and zeros, so they are usually merged.
    This changes no result but may add weights, so call it before anything lists them.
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
                note_parted(model, node.input[index], name)


def _restore_aliases(model: onnx.ModelProto) -> None:
    """PyTorch's TorchScript exporter keeps each merged weight's name, on an Identity node."""
    graph, weights = model.graph, weight_tensors(model)
    readers = Counter(name for node in all_nodes(graph) for name in node.input)
    outputs = {value.name for value in graph.output}
    for node in [n for n in graph.node if n.op_type == "Identity" and n.output[0] not in outputs]:
        source, alias = node.input[0], node.output[0]
        if source in weights and readers[source] > 1:
            weights[alias] = _add_copy(model, weights[source], alias)
            note_parted(model, alias, source)
            readers[source] -= 1
            graph.node.remove(node)


def _is_untrained(tensor: TensorProto) -> bool:
    """A matrix may be shared on purpose, but a vector of one repeated value rarely is."""
    return max(tensor.dims) == math.prod(tensor.dims) > 1 and is_uniform(tensor)


def _add_copy(model: onnx.ModelProto, tensor: TensorProto, name: str) -> TensorProto:
    copy = model.graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
    if model.ir_version < 4:  # before IR 4, every initializer is an input too
        model.graph.input.append(
            helper.make_tensor_value_info(name, copy.data_type, list(copy.dims))
        )
    return copy


def fix_sizes(model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, Sizes]:
    """Fix the input shapes, then declare and return all shapes but scalars' and unknown ranks."""
    set_input_shapes(model, {name: Shape(sizes) for name, sizes in inputs.items()})
    outputs = {value.name: value for value in model.graph.output}
    # The engine folds shape arithmetic, which onnx's own inference cannot see through.
    probe = copy_model(model)
    for node in probe.graph.node:
        if node.domain == "ai.onnx.ml" and node.op_type in _SHAPE_KEEPERS:
            kind, attributes = _SHAPE_KEEPERS[node.op_type]
            node.CopyFrom(helper.make_node(kind, node.input, node.output, **attributes))
    made = (name for node in model.graph.node if node.op_type != "Constant" for name in node.output)
    probe.graph.output.extend(onnx.ValueInfoProto(name=n) for n in made if n and n not in outputs)
    try:
        declared = Engine(probe, optimise="basic").outputs
    except InvalidModel as error:
        message = f"the model cannot take these shapes: {error}"
        raise ShapeMismatch(message, **error.details) from error

    found: dict[str, Sizes] = dict(inputs)
    for name, kind, shape in declared:
        if shape and kind.startswith("tensor("):
            found[name] = tuple(size if isinstance(size, int) else None for size in shape)
            element = TensorProto.DataType.Value(kind.removeprefix("tensor(")[:-1].upper())
            value = outputs[name] if name in outputs else model.graph.value_info.add(name=name)
            value.type.CopyFrom(helper.make_tensor_type_proto(element, found[name]))
    return found


def declare_outputs(model: onnx.ModelProto, signature: Signature) -> None:
    """Give a rank to the outputs that the file leaves without, as ONNX's checker demands."""
    for value in model.graph.output:
        spec, tensor = signature.outputs[value.name], value.type.tensor_type
        if spec.kind == "tensor" and not tensor.HasField("shape") and spec.shape.dims is not None:
            unknown = [None] * len(spec.shape.dims)
            element = helper.np_dtype_to_tensor_dtype(spec.dtype.numpy)
            value.type.CopyFrom(helper.make_tensor_type_proto(element, unknown))
