"""An MLP and a CNN for scikit-learn's digits, with random weights."""

import numpy as np
import onnx
from onnx import numpy_helper, parser
from sklearn.datasets import load_digits

_GRAPHS = {
    "mlp": """(float[batch, 1, 8, 8] x) => (float[batch, 10] logits) {
        pixels = Flatten(x)
        sums1 = Gemm<transB = 1>(pixels, weight1, bias1)
        hidden1 = Relu(sums1)
        sums2 = Gemm<transB = 1>(hidden1, weight2, bias2)
        hidden2 = Relu(sums2)
        logits = Gemm<transB = 1>(hidden2, weight3, bias3)
    }""",
    "cnn": """(float[batch, 1, 8, 8] x) => (float[batch, 10] logits) {
        sums1 = Conv<pads = [1, 1, 1, 1]>(x, weight1, bias1)
        hidden1 = Relu(sums1)
        sums2 = Conv<pads = [1, 1, 1, 1]>(hidden1, weight2, bias2)
        hidden2 = Relu(sums2)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(hidden2)
        features = Flatten(pooled)
        logits = Gemm<transB = 1>(features, weight3, bias3)
    }""",
}
_LAYERS = {
    "mlp": [(128, 64), (64, 128), (10, 64)],
    "cnn": [(16, 1, 3, 3), (32, 16, 3, 3), (10, 512)],
}
NAMES = tuple(_GRAPHS)


def digits() -> dict[str, np.ndarray]:
    pixels, labels = load_digits(return_X_y=True)
    return {"x": (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8), "label": labels}


def digits_model(name: str, seed: int = 0) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {name} {_GRAPHS[name]}')
    rng = np.random.default_rng(seed)
    for layer, shape in enumerate(_LAYERS[name], start=1):
        weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for kind, values in ("weight", weight), ("bias", rng.normal(0, 0.01, shape[0])):
            tensor = numpy_helper.from_array(values.astype(np.float32), f"{kind}{layer}")
            model.graph.initializer.append(tensor)
    return model
