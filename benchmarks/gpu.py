"""A convolutional model served on a GPU, beside the CPU and the GPU's limit in process."""

import argparse
import io
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import Request, drive, serving, shapeserve
from shapeserve import Context, Model

IMAGE = (3, 224, 224)


def resnet18() -> onnx.ModelProto:
    """ResNet-18's layers, with random weights and the batch norms folded away."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(op: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape: int) -> str:
        values = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:])) ** 0.5
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def conv(x: str, before: int, after: int, size: int, stride: int) -> str:
        filters = weight(after, before, size, size)
        return add("Conv", x, filters, strides=[stride] * 2, pads=[size // 2] * 4)

    x, before = add("Relu", conv("x", 3, 64, 7, 2)), 64
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = after // before
        inner = conv(add("Relu", conv(x, before, after, 3, stride)), after, after, 3, 1)
        x = add("Relu", add("Add", inner, conv(x, before, after, 1, 2) if stride > 1 else x))
        before = after
    y = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), weight(1000, 512), transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *IMAGE])],
        [helper.make_tensor_value_info(y, TensorProto.FLOAT, ["batch", 1000])],
        weights,
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def npy(image: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), image[None])
    return buffer.getvalue()


def limit(path: Path, device: str, images: np.ndarray) -> tuple[float, int]:
    """The most images a second that one session gives, and at which batch size."""
    rates = {}
    with Model().build(path, context=Context(device=device)) as model:
        for batch in (1, 4, 8, 16, 32, 64):
            model.run(feeds := {"x": images[:batch]})
            runs, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < 1:
                model.run(feeds)
                runs += 1
            rates[batch] = runs * batch / elapsed
    return max(rates.values()), max(rates, key=rates.get)


def served(
    path: Path, flags: list[str], images: np.ndarray, right: np.ndarray, seconds: int
) -> str:
    with serving(shapeserve(path, *flags)) as server, httpx.Client(timeout=60) as client:

        def ask(image: np.ndarray) -> list[float]:
            reply = client.post(f"{server.url}/predict", content=npy(image)).raise_for_status()
            return next(iter(reply.json()["outputs"].values()))["data"][0]

        request = Request("/predict", npy(images[0]))
        drive(server.url, request, 32, seconds)  # a GPU compiles kernels for each batch size
        with ThreadPoolExecutor(32) as pool:
            error = (
                np.abs(np.array(list(pool.map(ask, images))) - right).max() / np.abs(right).max()
            )
        loaded, alone = (drive(server.url, request, count, seconds) for count in (32, 1))
        if error > 1e-4 or any(run["refused"] or run["broken"] for run in (loaded, alone)):
            raise RuntimeError(f"wrong answers or failures: {error}, {loaded}, {alone}")
        [info] = client.get(f"{server.url}/models").json()["models"]
        workers = len(server.pids()) - 1
    return (
        f"| {info['provider']} | {workers} | {info['batching']['enabled']} "
        f"| {loaded['per_second']:,.0f} | {loaded['p99_ms']:.0f} | {alone['median_ms']:.1f} "
        f"| {error:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("device")
    parser.add_argument("--seconds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    images = np.random.default_rng(1).standard_normal((64, *IMAGE), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(resnet18(), path := Path(folder, "model.onnx"))
        [right] = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
            None, {"x": images}
        )
        print("| Provider | Workers | Batched | A second | p99, ms | Alone, ms | Largest error |")
        print("|---|---|---|---|---|---|---|")
        for device in ("cpu", arguments.device):
            options = ["--device", device, *flags]
            print(served(path, options, images, right, arguments.seconds), flush=True)
        rate, batch = limit(path, arguments.device, images)
        print(f"\nIn process on {arguments.device}: {rate:,.0f} a second, in batches of {batch}")


if __name__ == "__main__":
    main()
