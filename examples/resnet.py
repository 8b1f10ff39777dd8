"""Put a pretrained ResNet in FOLDER as ONNX, beside its publisher's own configuration.

python examples/resnet.py FOLDER [--model timm/resnet18.a1_in1k]

It stands in for an export from PyTorch. The publisher's weights are safetensors, and the graph
around them is written out here, so that trying the server needs no PyTorch.
"""

import argparse
import re
import shutil
from pathlib import Path

import onnx
from huggingface_hub import snapshot_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

# From transformers' names for the weights to timm's.
RENAMES = {
    r"resnet\.embedder\.embedder": "layer.0",
    r"resnet\.encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"classifier\.1": "fc",
}


class Network:
    """Builds a graph on named weights."""

    def __init__(self, weights):
        self.weights, self.nodes = weights, []

    def add(self, operator, *inputs, output=None, **attributes):
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def convolve(self, x, conv, norm, stride=1):
        padding = self.weights[f"{conv}.weight"].shape[-1] // 2
        x = self.add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[padding] * 4)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return self.add("BatchNormalization", x, *(f"{norm}.{name}" for name in statistics))

    def block(self, x, name, stride):
        depth = 3 if f"{name}.conv3.weight" in self.weights else 2
        y = x
        for at in range(1, depth + 1):
            y = y if at == 1 else self.add("Relu", y)
            step = stride if at == depth - 1 else 1
            y = self.convolve(y, f"{name}.conv{at}", f"{name}.bn{at}", step)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.add("Relu", self.add("Add", x, y))

    def resnet(self, x, prefix=""):
        """Its last feature map."""
        x = self.add("Relu", self.convolve(x, f"{prefix}conv1", f"{prefix}bn1", 2))
        x = self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            at = 0
            while f"{(name := f'{prefix}layer{stage}.{at}')}.conv1.weight" in self.weights:
                x, at = self.block(x, name, 2 if stage > 1 and at == 0 else 1), at + 1
        return x

    def save(self, path, inputs, outputs):
        """`inputs` and `outputs` are shapes by name."""

        def described(shapes):
            return [
                helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()
            ]

        used = {name for node in self.nodes for name in node.input}
        weights = [numpy_helper.from_array(w, n) for n, w in self.weights.items() if n in used]
        graph = helper.make_graph(
            self.nodes, "main", described(inputs), described(outputs), weights
        )
        opsets = [helper.make_opsetid("", 21)]
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


def renamed(name):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def prepare(repository, folder):
    source = Path(
        snapshot_download(repository, allow_patterns=["*config.json", "model.safetensors"])
    )
    net = Network({renamed(n): w for n, w in load_file(source / "model.safetensors").items()})
    x = net.add("Flatten", net.add("GlobalAveragePool", net.resnet("pixel_values")))
    net.add("Gemm", x, "fc.weight", "fc.bias", output="logits", transB=1)

    folder.mkdir(parents=True, exist_ok=True)
    for config in source.glob("*config.json"):
        shutil.copyfile(config, folder / config.name)
    inputs = {"pixel_values": ["N", 3, 224, 224]}
    net.save(folder / "model.onnx", inputs, {"logits": ["N", len(net.weights["fc.bias"])]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50")
    options = parser.parse_args()
    prepare(options.model, options.folder)
