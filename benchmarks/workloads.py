"""The five workloads: a model, and one request's arrays."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

WORK = (Path(__file__).parent / ".work").resolve()
NAMES = ("tiny", "mlp", "text", "image-json", "image-binary")


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path
    feeds: dict[str, np.ndarray]
    binary: bool = False


def prepare(name: str) -> Workload:
    rng = np.random.default_rng(0)
    if name == "text":
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return Workload(name, Path(path), tokens(rng, 32))
    model, shape = {
        "tiny": lambda: (mlp([32, 64, 10]), (1, 32)),
        "mlp": lambda: (mlp([784, 2048, 2048, 10]), (1, 784)),
        "image": lambda: (_convnet(), (1, 3, 224, 224)),
    }[name.partition("-")[0]]()
    path = WORK / name / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    feeds = {"x": rng.standard_normal(shape, np.float32)}
    return Workload(name, path, feeds, binary=name == "image-binary")


def tokens(rng: np.random.Generator, length: int) -> dict[str, np.ndarray]:
    ids = rng.integers(1000, 20000, (1, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def mlp(widths: list[int], seed: int = 0) -> onnx.ModelProto:
    rng, nodes, weights, last = np.random.default_rng(seed), [], {}, "x"
    for layer, (before, after) in enumerate(pairwise(widths)):
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"relu{layer}"]))
        weights[f"w{layer}"] = rng.standard_normal((before, after)) / np.sqrt(before)
        weights[f"b{layer}"] = rng.standard_normal(after)
        nodes.append(helper.make_node("Gemm", [last, f"w{layer}", f"b{layer}"], [f"sum{layer}"]))
        last = f"sum{layer}"
    nodes[-1].output[0] = "y"
    return _model(nodes, weights, [widths[0]], widths[-1])


def _convnet() -> onnx.ModelProto:
    rng, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for layer, (before, after) in enumerate(pairwise([3, 16, 32, 64])):
        weights[f"w{layer}"] = rng.standard_normal((after, before, 3, 3)) / np.sqrt(9 * before)
        nodes += [
            helper.make_node(
                "Conv", [last, f"w{layer}"], [f"c{layer}"], strides=[2, 2], pads=[1] * 4
            ),
            helper.make_node("Relu", [f"c{layer}"], [last := f"relu{layer}"]),
        ]
    weights["head"] = rng.standard_normal((64, 10))
    nodes += [
        helper.make_node("GlobalAveragePool", [last], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("MatMul", ["features", "head"], ["y"]),
    ]
    return _model(nodes, weights, [3, 224, 224], 10)


def _model(nodes: list, weights: dict, row: list[int], classes: int) -> onnx.ModelProto:
    graph = helper.make_graph(
        nodes,
        "workload",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *row])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", classes])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
