"""The baseline: FastAPI around ONNX Runtime as it is usually written, with pydantic bodies."""

import numpy as np
import onnxruntime as ort
import uvicorn
from common import HOST, SETUP
from fastapi import Body, FastAPI
from pydantic import create_model

session = ort.InferenceSession(SETUP.model)
app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})

DTYPES = {"tensor(float)": (float, np.float32), "tensor(int64)": (int, np.int64)}
INPUTS = session.get_inputs()


def nested(element: type, rank: int) -> type:
    return element if rank == 0 else list[nested(element, rank - 1)]


Inputs = create_model("Inputs", **{i.name: nested(DTYPES[i.type][0], len(i.shape)) for i in INPUTS})
Outputs = create_model("Outputs", output=nested(float, len(session.get_outputs()[0].shape)))


@app.post("/predict")
def predict(inputs: Inputs) -> Outputs:
    feeds = {i.name: np.array(getattr(inputs, i.name), DTYPES[i.type][1]) for i in INPUTS}
    return Outputs(output=session.run(None, feeds)[0].tolist())


@app.post("/predict-bytes")
def predict_bytes(body: bytes = Body(media_type="application/octet-stream")) -> Outputs:
    array = np.frombuffer(body, np.float32).reshape(-1, *INPUTS[0].shape[1:])
    return Outputs(output=session.run(None, {INPUTS[0].name: array})[0].tolist())


if __name__ == "__main__":
    uvicorn.run(app, host=HOST, port=SETUP.port, access_log=False, timeout_keep_alive=60)
