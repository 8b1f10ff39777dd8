"""Put the DETR object detector, its labels and its hooks in FOLDER/detector, ready to serve.

pip install huggingface-hub pillow
python examples/detector/prepare.py FOLDER

The publisher's weights are safetensors. The graph around them is written out here, so that the
example needs no PyTorch.
"""

import argparse
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from safetensors.numpy import load_file

REPOSITORY = "facebook/detr-resnet-50"
WIDTH, HEADS, LAYERS = 256, 8, 6
Network = runpy.run_path(Path(__file__).parents[1] / "resnet.py")["Network"]


class Detr(Network):
    def constant(self, value, dtype=np.float32):
        self.weights[name := f"constant_{len(self.weights)}"] = np.array(value, dtype)
        return name

    def reshape(self, x, shape):
        return self.add("Reshape", x, self.constant(shape, np.int64))

    def linear(self, x, name, output=None):
        x = self.add("MatMul", x, self.constant(self.weights[f"{name}.weight"].T))
        return self.add("Add", x, f"{name}.bias", output=output)

    def normalize(self, x, name):
        return self.add("LayerNormalization", x, f"{name}.weight", f"{name}.bias")

    def attend(self, x, name, queries, keys, values):
        def heads(tensor, projection, order):
            split = self.reshape(self.linear(tensor, f"{name}.{projection}"), [0, 0, HEADS, -1])
            return self.add("Transpose", split, perm=order)

        q, k = heads(queries, "q_proj", [0, 2, 1, 3]), heads(keys, "k_proj", [0, 2, 3, 1])
        scores = self.add("Mul", self.add("MatMul", q, k), self.constant((WIDTH / HEADS) ** -0.5))
        y = self.add("MatMul", self.add("Softmax", scores), heads(values, "v_proj", [0, 2, 1, 3]))
        y = self.reshape(self.add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        y = self.linear(y, f"{name}.out_proj")
        return self.normalize(self.add("Add", x, y), f"{name}_layer_norm")

    def layer(self, x, name, positions, memory=None):
        placed = self.add("Add", x, positions)
        x = self.attend(x, f"{name}.self_attn", placed, placed, x)
        if memory:
            x = self.attend(x, f"{name}.encoder_attn", self.add("Add", x, positions), *memory)
        y = self.linear(self.add("Relu", self.linear(x, f"{name}.fc1")), f"{name}.fc2")
        return self.normalize(self.add("Add", x, y), f"{name}.final_layer_norm")

    def positions(self, features):
        """Sines and cosines of each cell's row, and then of its column."""
        steps = np.arange(WIDTH // 2)
        speeds = self.constant(2 * np.pi / 10000 ** (steps // 2 * 2 / len(steps)))
        phases, one = self.constant(steps % 2 * np.pi / 2), self.constant(1, np.int64)
        grid, halves = self.add("Shape", features, start=2), []
        for axis, shape in enumerate(([-1, 1, 1], [1, -1, 1])):
            size = self.add("Gather", grid, self.constant(axis, np.int64))
            cells = self.add("Range", one, self.add("Add", size, one), one)
            shares = self.add(
                "Div", *(self.add("Cast", n, to=TensorProto.FLOAT) for n in (cells, size))
            )
            angles = self.add("Add", self.add("Mul", self.reshape(shares, shape), speeds), phases)
            whole = self.add("Concat", grid, self.constant([len(steps)], np.int64), axis=0)
            halves.append(self.add("Expand", self.add("Sin", angles), whole))
        return self.reshape(self.add("Concat", *halves, axis=2), [1, -1, WIDTH])

    def build(self):
        x = self.resnet("pixel_values", "model.backbone.conv_encoder.model.")
        x = self.add("Conv", x, "model.input_projection.weight", "model.input_projection.bias")
        positions = self.positions(x)
        x = self.add("Transpose", self.reshape(x, [0, WIDTH, -1]), perm=[0, 2, 1])
        for at in range(LAYERS):
            x = self.layer(x, f"model.encoder.layers.{at}", positions)
        memory = self.add("Add", x, positions), x
        queries = "model.query_position_embeddings.weight"
        mean = self.add("ReduceMean", x, self.constant([1], np.int64))  # it has the batch's size
        x = self.add("Mul", mean, self.constant(np.zeros_like(self.weights[queries])))
        for at in range(LAYERS):
            x = self.layer(x, f"model.decoder.layers.{at}", queries, memory)
        x = self.normalize(x, "model.decoder.layernorm")
        self.linear(x, "class_labels_classifier", output="logits")
        for at in range(2):
            x = self.add("Relu", self.linear(x, f"bbox_predictor.layers.{at}"))
        self.add("Sigmoid", self.linear(x, "bbox_predictor.layers.2"), output="pred_boxes")


def prepare(folder):
    names = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    labels = [*(names[str(at)] for at in range(len(names))), "no object"]
    (net := Detr(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))).build()

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")
    for name in ("hooks.py", "detector.toml"):
        shutil.copyfile(Path(__file__).with_name(name), folder / name)
    outputs = {"logits": ["N", 100, len(labels)], "pred_boxes": ["N", 100, 4]}
    net.save(folder / "model.onnx", {"pixel_values": ["N", 3, "height", "width"]}, outputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder / "detector")
