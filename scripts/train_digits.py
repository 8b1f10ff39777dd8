"""Train models/digits.onnx and write examples/digits.json: `make digits`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

ROOT = Path(__file__).resolve().parent.parent
MAX_PIXEL = 16


def to_onnx(classifier: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "hidden.weight": classifier.coefs_[0] / MAX_PIXEL,  # so that it takes raw pixels
        "hidden.bias": classifier.intercepts_[0],
        "output.weight": classifier.coefs_[1],
        "output.bias": classifier.intercepts_[1],
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["x", "hidden.weight", "hidden.bias"], ["sums"], "hidden"),
            helper.make_node("Relu", ["sums"], ["features"], "relu"),
            helper.make_node(
                "Gemm", ["features", "output.weight", "output.bias"], ["logits"], "output"
            ),
            helper.make_node("Softmax", ["logits"], ["scores"], "softmax", axis=1),
        ],
        "digits",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 64])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        pixels, labels, test_size=0.2, random_state=0, stratify=labels
    )
    classifier = MLPClassifier((64,), max_iter=1000, random_state=0)
    classifier.fit(train_x / MAX_PIXEL, train_y)
    print(f"held-out accuracy: {classifier.score(test_x / MAX_PIXEL, test_y):.1%}")

    model = to_onnx(classifier)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, ROOT / "models/digits.onnx")
    seven = test_x[test_y == 7][0].astype(int).tolist()
    request = {"model": "digits", "inputs": {"x": [seven]}}
    (ROOT / "examples/digits.json").write_text(json.dumps(request) + "\n")


if __name__ == "__main__":
    main()
