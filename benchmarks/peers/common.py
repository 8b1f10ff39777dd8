"""What the peers' scripts share: their setup, the session, and orjson without validation."""

import os
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import orjson

HOST = "127.0.0.1"
SETUP = SimpleNamespace(**orjson.loads(os.environ["PEER_SETUP"]))

Tensors = dict[str, np.ndarray]


class Engine:
    def __init__(self, model: str = SETUP.model) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = SETUP.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(SETUP.spin)))
        self.session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        print(SETUP.loaded_line, flush=True)

    def run(self, feeds: Tensors) -> np.ndarray:
        return self.session.run(None, feeds)[0]

    def run_batch(self, requests: list[Tensors]) -> list[np.ndarray]:
        """Every request has one row."""
        if len(requests) == 1:
            return [self.run(requests[0])]
        feeds = {name: np.concatenate([each[name] for each in requests]) for name in SETUP.inputs}
        output = self.run(feeds)
        return [output[row : row + 1] for row in range(len(requests))]

    def answer(self, body: bytes) -> bytes:
        return encode(self.run(decode(body)))


def arrays(lists: dict[str, list]) -> Tensors:
    return {name: np.array(lists[name], spec["dtype"]) for name, spec in SETUP.inputs.items()}


def decode(body: bytes) -> Tensors:
    if not SETUP.binary:
        return arrays(orjson.loads(body))
    [(name, spec)] = SETUP.inputs.items()
    return {name: np.frombuffer(body, spec["dtype"]).reshape(spec["shape"])}


def encode(output: np.ndarray) -> bytes:
    return orjson.dumps({"output": output}, option=orjson.OPT_SERIALIZE_NUMPY)
