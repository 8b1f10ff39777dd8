"""Put ResNet-50, its labels and its hooks in FOLDER/photo, ready to serve.

pip install huggingface-hub pillow
python examples/photo/prepare.py FOLDER

The publisher's weights are safetensors. The graph around them is written out here, so that the
example needs no PyTorch.
"""

import argparse
import json
import shutil
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

REPOSITORY = "microsoft/resnet-50"


class ResNet:
    def __init__(self, weights):
        self.weights, self.nodes = weights, []

    def add(self, operator, *inputs, output=None, **attributes):
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def convolve(self, x, layer, stride=1):
        kernel = f"{layer}.convolution.weight"
        padding = self.weights[kernel].shape[-1] // 2
        x = self.add("Conv", x, kernel, strides=[stride] * 2, pads=[padding] * 4)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return self.add(
            "BatchNormalization", x, *(f"{layer}.normalization.{s}" for s in statistics)
        )

    def bottleneck(self, x, block, stride):
        y = self.add("Relu", self.convolve(x, f"{block}.layer.0"))
        y = self.add("Relu", self.convolve(y, f"{block}.layer.1", stride))
        y = self.convolve(y, f"{block}.layer.2")
        if f"{block}.shortcut.convolution.weight" in self.weights:
            x = self.convolve(x, f"{block}.shortcut", stride)
        return self.add("Relu", self.add("Add", x, y))

    def to_onnx(self, depths):
        x = self.add("Relu", self.convolve("pixel_values", "resnet.embedder.embedder", 2))
        x = self.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x = self.bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{index}", stride)
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", x, "classifier.1.weight", "classifier.1.bias", output="logits", transB=1)

        used = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["N", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 1000])],
            [numpy_helper.from_array(w, name) for name, w in self.weights.items() if name in used],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def prepare(folder):
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    labels = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")
    for name in ("hooks.py", "photo.toml"):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    onnx.save(ResNet(weights).to_onnx(config["depths"]), folder / "model.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder / "photo")
