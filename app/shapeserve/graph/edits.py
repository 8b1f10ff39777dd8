"""In-place graph edits that change no computed value."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping, MutableSequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, inliner, numpy_helper

from shapeserve.errors import InvalidModel, quote
from shapeserve.graph.traverse import (
    STANDARD_DOMAINS,
    all_graphs,
    all_nodes,
    attribute,
    copy_model,
    in_dependency_order,
    require_standard_opset,
    upstream,
)
from shapeserve.tensors.shapes import Shape
from shapeserve.text import decode

Labels = tuple[str, ...] | tuple[int, ...]
# Each operator's list argument, and the opset in which it changed from an attribute to an input.
_LIST_ARGUMENTS = {"Reshape": ("shape", 5), "Squeeze": ("axes", 13), "Unsqueeze": ("axes", 13)}


def unzip_maps(model: onnx.ModelProto) -> dict[str, Labels]:
    """Turn each ZipMap output into the `[rows, classes]` tensor behind it; return the labels."""
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    labels = {}
    for output in graph.output:
        node = producers.pop(output.name, None)
        while node is not None and node.op_type == "Identity" and node.input:
            node = producers.pop(node.input[0], None)
        if node is None or (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap"):
            continue
        texts = attribute(node, "classlabels_strings")
        classes: Labels = (
            tuple(decode(text, f"the ZipMap label {quote(text)}", InvalidModel) for text in texts)
            if texts
            else tuple(attribute(node, "classlabels_int64s", ()))
        )
        allow_bare_initializers(model)
        # ZipMap reads a vector as one row, so Identity would not do.
        reshape = reshape_node(model, "Reshape", node.input[0], node.output[0], [-1, len(classes)])
        reshape.name = node.name
        node.CopyFrom(reshape)
        output.type.CopyFrom(
            helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(classes)])
        )
        labels[output.name] = classes
    if labels:
        drop_where(graph.value_info, lambda info: info.type.HasField("sequence_type"))
    return labels


def zip_maps(model: onnx.ModelProto, labels: Mapping[str, Labels]) -> None:
    """The reverse of `unzip_maps`, for outputs that a node makes."""
    for output in (output for output in model.graph.output if output.name in labels):
        classes, scores = labels[output.name], f"{output.name}/scores"
        zipmap = helper.make_node("ZipMap", [scores], [output.name], domain="ai.onnx.ml")
        rename(model.graph, {output.name: scores})
        output.name, is_text = zipmap.output[0], isinstance(classes[0], str)
        name = "classlabels_strings" if is_text else "classlabels_int64s"
        zipmap.attribute.append(helper.make_attribute(name, classes))
        model.graph.node.append(zipmap)
        key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
        score = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
        output.type.CopyFrom(
            helper.make_sequence_type_proto(helper.make_map_type_proto(key, score))
        )


def reshape_node(
    model: onnx.ModelProto, operator: str, source: str, target: str, values: list[int]
) -> onnx.NodeProto:
    """A Reshape, Squeeze or Unsqueeze, with its shape or axes where the model's opset has them."""
    node = helper.make_node(operator, [source], [target])
    argument, since = _LIST_ARGUMENTS[operator]
    if require_standard_opset(model) >= since:
        node.input.append(add_initializer(model.graph, f"{target}/{argument}", values))
    else:
        node.attribute.append(helper.make_attribute(argument, values))
    return node


def supply_locale(model: onnx.ModelProto) -> None:
    """StringNormalizer defaults to en_US.UTF-8, and will not load where that is not installed."""
    nodes = [n for n in all_nodes(model.graph) if n.op_type == "StringNormalizer"]
    if nodes and not _has_locale(b"en_US.UTF-8"):
        for node in nodes:
            if attribute(node, "locale") is None:
                node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))


def _has_locale(name: bytes) -> bool:
    # `locale.setlocale` would change it for every thread.
    libc = ctypes.CDLL(None)
    libc.newlocale.restype = ctypes.c_void_p
    handle = libc.newlocale(1, name, None)
    if handle:
        libc.freelocale(ctypes.c_void_p(handle))
    return bool(handle)


def drop_unused_opsets(model: onnx.ModelProto) -> onnx.ModelProto:
    used = {node.domain for node in all_nodes(model.graph)} | {""}
    drop_where(model.opset_import, lambda opset: opset.domain not in used)
    return model


def set_input_shapes(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
    """Set these input shapes, and clear every shape that was inferred from the old ones."""
    for value in model.graph.input:
        if value.name in shapes:
            write_shape(value, shapes[value.name])
    for graph in all_graphs(model.graph):
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")


def write_shape(value: onnx.ValueInfoProto, shape: Shape) -> None:
    """Does nothing for unknown rank, or for a value that is not a tensor."""
    optional = value.type.HasField("optional_type")
    written = value.type.optional_type.elem_type if optional else value.type
    if shape.dims is not None and written.HasField("tensor_type"):
        dims = [dim.size if dim.is_fixed else dim.name for dim in shape.dims]
        written.CopyFrom(helper.make_tensor_type_proto(written.tensor_type.elem_type, dims))


def allow_bare_initializers(model: onnx.ModelProto) -> None:
    """Upgrade to IR 4. Before it, initializers were listed as inputs too, yet were constants."""
    if model.ir_version < 4:
        model.ir_version = 4
        drop_inputs(model.graph, {tensor.name for tensor in model.graph.initializer})


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, in which every node is in the graph or its subgraphs."""
    if not model.functions:
        return copy_model(model)
    import_domains(inlined := inliner.inline_local_functions(model), model)
    return inlined


def import_domains(model: onnx.ModelProto, original: onnx.ModelProto) -> None:
    """The engine needs no import for its own domains, and the inliner drops a function's."""
    versions = {i.domain: i.version for f in original.functions for i in f.opset_import}
    imported = {opset.domain for opset in model.opset_import}
    for domain in {node.domain for node in all_nodes(model.graph)} - imported:
        if domain not in STANDARD_DOMAINS or imported.isdisjoint(STANDARD_DOMAINS):
            model.opset_import.add(domain=domain, version=versions.get(domain, 1))


def add_initializer(graph: onnx.GraphProto, name: str, value: ArrayLike) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def rename(outermost: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors wherever they are defined or used, subgraphs included."""
    for graph in all_graphs(outermost):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in graph.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort topologically, as ONNX's checker demands."""
    place = {tuple(node.output): at for at, node in enumerate(in_dependency_order(graph))}
    graph.node.sort(key=lambda node: place[tuple(node.output)])


def prune(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """Remove the nodes that `outputs` do not need. Returns the tensors that they do need."""
    nodes, needed = upstream(in_dependency_order(graph), outputs)
    kept = {tuple(node.output) for node in nodes}
    drop_where(graph.node, lambda node: tuple(node.output) not in kept)
    return needed


def drop_inputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    drop_where(graph.input, lambda value: value.name in names)


def drop_constants(graph: onnx.GraphProto, names: Collection[str]) -> None:
    drop_where(graph.initializer, lambda tensor: tensor.name in names)
    drop_where(graph.node, lambda node: node.op_type == "Constant" and node.output[0] in names)


def drop_definitions(graph: onnx.GraphProto, names: Collection[str]) -> None:
    drop_inputs(graph, names)
    drop_constants(graph, names)


def drop_where(items: MutableSequence[Any], is_dropped: Callable[[Any], bool]) -> None:
    """Delete from a repeated field in place. Refilling it would copy the messages that stay."""
    for at in reversed(range(len(items))):
        if is_dropped(items[at]):
            del items[at]
