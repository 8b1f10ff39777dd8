"""A Tokenizer pads each row to the longest in the batch, so its result depends on the neighbours.

scikit-learn's vectorisers pass it straight to a count of known terms, which forgets the padding.
"""

from collections import Counter
from collections.abc import Collection

import onnx
from onnx import helper

from shapeserve.graph.rows.facts import RowsMayMix
from shapeserve.graph.traverse import STANDARD_DOMAINS, attribute, describe


def join_tokenizers(nodes: list[onnx.NodeProto], outputs: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes, with each Tokenizer standing for all the steps from text to counts of terms."""
    uses = Counter([*outputs, *(name for node in nodes for name in node.input)])
    only_reader = {
        name: node
        for node in nodes
        for name in node.input
        if uses[name] == 1 and node.domain in STANDARD_DOMAINS
    }
    joined, padded = [], set[str]()
    for node in nodes:
        if node.op_type == "Tokenizer":
            step: onnx.NodeProto | None = node
            while step is not None and (step is node or _keeps_a_matrix(step)):
                padded.add(step.output[0])
                step = only_reader.get(step.output[0])
            if step is None or not _ignores(step, attribute(node, "pad_value")):
                raise RowsMayMix(f"{describe(node)} pads each row to the longest in the batch")
            joined.append(
                helper.make_node(
                    "Tokenizer", node.input, step.output, node.name, domain=node.domain
                )
            )
        elif padded.isdisjoint(node.input):
            joined.append(node)
    return joined


def _keeps_a_matrix(node: onnx.NodeProto) -> bool:
    return node.op_type == "Identity" or (
        node.op_type == "Flatten" and attribute(node, "axis", 1) == 1
    )


def _ignores(node: onnx.NodeProto, padding: bytes) -> bool:
    return node.op_type == "TfIdfVectorizer" and padding not in attribute(node, "pool_strings", ())
