"""JPEGs of a megapixel to labels, with ResNet-18: `python -m benchmarks.photos`."""

import argparse
import io
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from itertools import cycle
from multiprocessing.pool import Pool

import numpy as np
import onnxruntime as ort
from PIL import Image

from benchmarks.harness import Request, free_port
from benchmarks.peers.catalog import SCRIPTS
from benchmarks.peers.photo_labels import Labeller
from benchmarks.routes import Disqualified, Exam, Route
from benchmarks.server import CONNECTIONS, Server, exit_on_signals, start_shapeserve, stop
from benchmarks.workloads import WORK
from examples.resnet import prepare
from shapeserve.host import usable_cores

MODEL = WORK / "photos/resnet/model.onnx"
SIZE, PHOTOS, QUALITY = (1152, 864), 8, 90
OURS, IN_PROCESS = "Shapeserve", "Pillow and ONNX Runtime, with no server"
_LOADED_LINE = "a worker has loaded the model"


@cache
def photos() -> list[bytes]:
    """Parts of scikit-learn's two photos, enlarged, with a sensor's noise."""
    rng, made = np.random.default_rng(0), []
    for at in range(PHOTOS):
        with Image.open(
            files("sklearn.datasets.images") / ("china.jpg", "flower.jpg")[at % 2]
        ) as own:
            pixels = np.asarray(own.resize(SIZE, box=(10 * at, 0, 10 * at + 560, 420)))
        noisy = (pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=QUALITY)
        made.append(file.getvalue())
    return made


@cache
def labeller() -> Labeller:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(MODEL, options, ["CPUExecutionProvider"])
    return Labeller(MODEL, lambda feeds: session.run(None, feeds)[0])


def as_numbers(labels: list[dict]) -> list[float]:
    """A wrong class differs by more than the exam allows, and so does a wrong score."""
    return [n for each in labels for n in (int(each["label"][6:]) / 1000, each["score"])]


def exam(path: str) -> Exam:
    headers = {"Content-Type": "image/jpeg"}
    route = Route(path, lambda body, _: (body, headers), lambda r: as_numbers(r["results"][0]))
    answers = [np.array(as_numbers(labeller().labels(photo))) for photo in photos()]
    return Exam(route, [Request(path, photo, headers) for photo in photos()], answers)


def fastapi_setups(cores: int) -> dict[str, dict]:
    each = {"workers": cores, "threads": 1, "pool": 1}
    return {
        "FastAPI, a process for each core": each | {"off_loop": False},
        "FastAPI, a process for each core, on a thread": each | {"off_loop": True},
        "FastAPI, one process, a thread for each core": each
        | {"workers": 1, "pool": cores, "off_loop": True},
    }


def start_fastapi(setup: dict, exam: Exam) -> Server:
    port = free_port()
    setup = setup | {"port": port, "model": str(MODEL), "spin": False, "loaded_line": _LOADED_LINE}
    return Server(
        [sys.executable, str(SCRIPTS / "fastapi_photos_app.py")],
        port,
        exam,
        lambda server: server.log().count(_LOADED_LINE) >= setup["workers"],
        {"PEER_SETUP": json.dumps(setup)},
    )


def rate_of(work: Callable[[bytes], object], seconds: float) -> float:
    work(photos()[0])
    started = time.perf_counter()
    count, spent, bodies = 0, 0.0, cycle(photos())
    while spent < seconds:
        work(next(bodies))
        count, spent = count + 1, time.perf_counter() - started
    return count / spent


def one_core(seconds: float) -> float:
    return rate_of(labeller().labels, seconds)


def in_process(pool: Pool, cores: int, seconds: float) -> float:
    return sum(pool.map(one_core, [seconds] * cores, chunksize=1))


def served(server: Server, exam: Exam, seconds: float) -> float:
    return server.time(exam.requests, CONNECTIONS, seconds)["per_second"]


def compare(seconds: float, repeats: int) -> dict[str, list[float]]:
    """Photos a second in each round."""
    cores, ours, theirs = usable_cores(), exam("/models/resnet/classify"), exam("/predict")
    servers: dict[str, tuple[Server, Exam]] = {}
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        exit_on_signals()
        try:
            servers[OURS] = start_shapeserve(MODEL.parents[1], ours), ours
            for name, setup in fastapi_setups(cores).items():
                servers[name] = start_fastapi(setup, theirs), theirs
            timers = {name: partial(served, *pair) for name, pair in servers.items()}
            timers[IN_PROCESS] = partial(in_process, pool, cores)
            rates: dict[str, list[float]] = {name: [] for name in timers}
            for number in range(repeats):
                for name in list(timers)[:: -1 if number % 2 else 1]:
                    rates[name].append(timers[name](seconds))
                    print(f"{name}: {rates[name][-1]:.1f} a second", flush=True)
            for server, its_exam in servers.values():
                server.check(its_exam)
        finally:
            stop(server for server, _ in servers.values())
    return rates


def report(rates: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print("\n| | Photos a second | Least and most |\n|---|---|---|")
    for name, each in rates.items():
        print(f"| {name} | {medians[name]:.1f} | {min(each):.1f} to {max(each):.1f} |")
    best = max(rate for name, rate in medians.items() if name.startswith("FastAPI"))
    print(f"\n{medians[OURS] / best:.2f} times the best FastAPI app (target: 1.2)")
    print(f"{medians[OURS] / medians[IN_PROCESS]:.0%} of the rate with no server (target: 85%)")
    decoding, whole = (1000 / rate_of(work, 1) for work in (labeller().pixels, labeller().labels))
    size = statistics.mean(map(len, photos())) / 1000
    print(f"On one core, a photo of {size:.0f} kB takes {whole:.1f} ms, {decoding:.1f} in Pillow")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if not MODEL.exists():
        prepare("timm/resnet18.a1_in1k", MODEL.parent)
    try:
        report(compare(options.seconds, options.repeats))
    except Disqualified as error:
        sys.exit(f"a server failed: {error}")


if __name__ == "__main__":
    main()
