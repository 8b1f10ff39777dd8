"""Shapes that depend on a request's values, and how large such a dim can get."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx

from shapeserve.graph.traverse import attribute, reads, subgraphs
from shapeserve.tensors.shapes import MAX_SIZE, Dim, Shape

_EVERY = range(8)
# For each operator, the inputs whose values decide the result's shape.
_DECIDING_INPUTS: dict[str, Collection[int]] = {
    **dict.fromkeys(("NonMaxSuppression", "NonZero", "Range", "Unique", "ConstantOfShape"), _EVERY),
    **dict.fromkeys(("ImageDecoder", "StringNormalizer", "StringSplit", "Tokenizer"), _EVERY),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), _EVERY),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Compress", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Reshape", "Split", "SplitToSequence", "Squeeze", "Tile"), (1,)),
    **dict.fromkeys(("SequenceAt", "SequenceErase", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("Col2Im", "DFT", "Resize", "Slice"), (1, 2, 3, 4)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), (2,)),
}


def shaped_by_values(nodes: Iterable[onnx.NodeProto], inputs: Collection[str]) -> set[str]:
    """The tensors whose shapes may change with the values of these inputs."""
    varying, shaped = set(inputs), set[str]()
    for node in nodes:
        read = reads(node)
        deciding = (
            (1,) if node.op_type.startswith("Reduce") else _DECIDING_INPUTS.get(node.op_type, ())
        )
        arguments = {name for at, name in enumerate(node.input) if at in deciding}
        if read & shaped or (read if any(subgraphs(node)) else arguments) & varying:
            shaped.update(node.output)
            varying.update(node.output)
        elif read & varying and node.op_type not in ("Shape", "Size"):
            varying.update(node.output)
    return shaped


@dataclass(frozen=True)
class Count:
    """One data-dependent dim: its range, and the rank and axis of each tensor that has it."""

    dim: Dim
    places: dict[str, tuple[int, int]]


def counting_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in nodes if node.op_type in ("Compress", "NonZero", "TopK", "Unique")]


def counts(nodes: Iterable[onnx.NodeProto], shapes: Mapping[str, Shape]) -> Iterator[Count]:
    for node in counting_nodes(nodes):
        shape = shapes.get(node.input[0])
        if shape is None or shape.dims is None:
            continue
        axis = attribute(node, "axis", -1 if node.op_type == "TopK" else None)
        source = shape.element_bounds() if axis is None else shape.dims[axis]
        along = (1, 0) if axis is None else (len(shape), axis % len(shape))
        places: dict[str, list[tuple[int, int] | None]] = {
            "Compress": [along],
            "NonZero": [(2, 1)],
            "TopK": [along, along],
            "Unique": [along, (1, 0), None, (1, 0)],
        }
        least = min(source.low, 1) if node.op_type == "Unique" else 0
        most = source.high if source.high is None or source.high <= MAX_SIZE else None
        named = zip(node.output, places[node.op_type], strict=False)
        yield Count(Dim(least, most), {name: at for name, at in named if name and at})
