"""Put DistilGPT2, its tokenizer and its hook in FOLDER/generate, ready to serve.

pip install huggingface-hub 'tokenizers>=1'
python examples/generate/prepare.py FOLDER

The publisher's weights are safetensors. The graph around them is written out here, so that the
example needs no PyTorch. It takes the new tokens and the cache, and scores the token after them.
"""

import argparse
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, LAYERS, VOCABULARY = 768, 12, 6, 50257
Network = runpy.run_path(Path(__file__).parents[1] / "resnet.py")["Network"]


class Gpt2(Network):
    def constant(self, value, dtype=np.int64):
        self.weights[name := f"constant_{len(self.weights)}"] = np.array(value, dtype)
        return name

    def linear(self, x, name):
        return self.add("Add", self.add("MatMul", x, f"{name}.weight"), f"{name}.bias")

    def normalize(self, x, name):
        return self.add("LayerNormalization", x, f"{name}.weight", f"{name}.bias")

    def length(self, x, axis):
        return self.add("Gather", self.add("Shape", x), self.constant(axis))

    def attend(self, x, layer, mask):
        name = f"transformer.h.{layer}.attn"
        x = self.linear(x, f"{name}.c_attn")
        x = self.add("Reshape", x, self.constant([0, 0, 3, HEADS, WIDTH // HEADS]))
        x = self.add("Transpose", x, perm=[0, 2, 3, 1, 4])
        q, k, v = (self.add("Gather", x, self.constant(at), axis=1) for at in range(3))
        k, v = (
            self.add("Concat", f"past_key_values.{part}", new, axis=2, output=f"present.{part}")
            for part, new in ((f"{layer}.key", k), (f"{layer}.value", v))
        )
        scores = self.add("MatMul", q, self.add("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.add("Mul", scores, self.constant((WIDTH / HEADS) ** -0.5, np.float32))
        y = self.add("MatMul", self.add("Softmax", self.add("Add", scores, mask)), v)
        y = self.add("Transpose", y, perm=[0, 2, 1, 3])
        return self.linear(self.add("Reshape", y, self.constant([0, 0, WIDTH])), f"{name}.c_proj")

    def build(self):
        past, one = self.length("past_key_values.0.key", 2), self.constant(1)
        total = self.add("Add", past, self.length("input_ids", 1))
        new, every = (self.add("Range", first, total, one) for first in (past, self.constant(0)))
        is_later = self.add("Greater", every, self.add("Unsqueeze", new, self.constant([1])))
        mask = self.add("Where", is_later, *(self.constant(n, np.float32) for n in (-np.inf, 0)))

        x = self.add("Gather", "transformer.wte.weight", "input_ids")
        x = self.add("Add", x, self.add("Gather", "transformer.wpe.weight", new))
        for layer in range(LAYERS):
            name = f"transformer.h.{layer}"
            x = self.add("Add", x, self.attend(self.normalize(x, f"{name}.ln_1"), layer, mask))
            y = self.linear(self.normalize(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            y = self.linear(self.add("Gelu", y, approximate="tanh"), f"{name}.mlp.c_proj")
            x = self.add("Add", x, y)
        last = self.normalize(self.add("Gather", x, self.constant(-1), axis=1), "transformer.ln_f")
        self.add("Gemm", last, "transformer.wte.weight", transB=1, output="logits")

    def save(self, path):
        describe = helper.make_tensor_value_info

        def cache(prefix, length):
            shape = ["N", HEADS, length, WIDTH // HEADS]
            return [
                describe(f"{prefix}.{layer}.{kind}", TensorProto.FLOAT, shape)
                for layer in range(LAYERS)
                for kind in ("key", "value")
            ]

        ids = describe("input_ids", TensorProto.INT64, ["N", "new"])
        logits = describe("logits", TensorProto.FLOAT, ["N", VOCABULARY])
        inputs = [ids, *cache("past_key_values", "past")]
        outputs = [logits, *cache("present", "total")]
        used = {name for node in self.nodes for name in node.input}
        weights = [numpy_helper.from_array(w, n) for n, w in self.weights.items() if n in used]
        graph = helper.make_graph(self.nodes, "main", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", 21)]
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


def prepare(folder: Path):
    own = [Path(__file__).with_name(name) for name in ("hooks.py", "generate.toml")]
    tokenizer = Path(hf_hub_download(REPOSITORY, "tokenizer.json"))
    (net := Gpt2(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))).build()

    folder.mkdir(parents=True, exist_ok=True)
    for file in (*own, tokenizer):
        shutil.copyfile(file, folder / file.name)
    net.save(folder / "model.onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder / "generate")
