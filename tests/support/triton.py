"""Triton's folders, and a model manager in this process for what has no route of its own."""

from contextlib import asynccontextmanager

import numpy as np

from shapeserve import Settings
from shapeserve.api.services import Services
from shapeserve.serving.sources.opening import open_source
from shapeserve.serving.state.store import Store
from tests.support.graphs import dense, graph, scale
from tests.support.pipelines import COUNTER
from tests.support.server import eventually


def model_folder(folder, config, files):
    """Appears whole, since a server may be watching. `files` are bytes by path."""
    draft = folder.with_name(f".{folder.name}")
    for name, content in {"config.pbtxt": config, **files}.items():
        if content is not None:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return draft.rename(folder)


def settled(server, id):
    eventually(lambda: server.info(id).get("state") in ("ready", "failed"))
    return server.info(id)


@asynccontextmanager
async def manager_of(folder, **settings):
    settings = Settings(path=folder, threads=1, **settings)
    services = Services(settings, Store(settings.state_folder), open_source(settings))
    async with services.running():
        await services.manager.first_loads_ended.wait()
        yield services.manager


ENSEMBLE = """
platform: "ensemble"
max_batch_size: 8
input { name: "RAW" data_type: TYPE_FP32 dims: [4] }
output { name: "SCORES" data_type: TYPE_FP32 dims: [3] label_filename: "labels.txt" }
ensemble_scheduling {
  step {
    model_name: "head" model_version: -1
    input_map { key: "x" value: "scaled" } output_map { key: "y" value: "SCORES" }
  }
  step {
    model_name: "scale" model_version: 1
    input_map { key: "x" value: "RAW" } output_map { key: "y" value: "scaled" }
  }
}
"""
IMPLICIT_STATE = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [1] }
output { name: "total" data_type: TYPE_FP32 dims: [1] }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  oldest { max_candidate_sequences: 4 }
  state {
    input_name: "sum" output_name: "next" data_type: TYPE_FP32 dims: [-1]
    initial_state { name: "first" data_type: TYPE_FP32 dims: [1] data_file: "hundred" }
  }
}
"""
# It shows what it was told, and its state is an output too.
CONTROLLED = graph(
    """(float[N, W] x, float[N, 1] START, int32[N, 1] END, bool[N, 1] READY, uint64[N, 1] ID,
        float[N, 1] seen) => (float[N, 4] told, float[N, 1] next) {
        end = Cast <to = 1> (END)  ready = Cast <to = 1> (READY)  id = Cast <to = 1> (ID)
        told = Concat <axis = 1> (START, end, ready, id)
        most = ReduceMax(x, one)  shifted = Mul(seen, ten)  next = Add(shifted, most)
    }""",
    one=[1],
    ten=np.float32(10),
)
CONTROLS = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output [{ name: "told" dims: [4] }, { name: "next" dims: [1] }]
sequence_batching {
  control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
    { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 7] } },
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
  state { input_name: "seen" output_name: "next" data_type: TYPE_FP32 dims: [-1] }
}
"""
OVER_STATE = """
platform: "ensemble"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [1] }
output { name: "total" data_type: TYPE_FP32 dims: [1] }
ensemble_scheduling { step [
  { model_name: "scale" input_map { key: "x" value: "x" } output_map { key: "y" value: "t" } },
  { model_name: "sum" input_map { key: "x" value: "t" } output_map { key: "total" value: "total" } }
] }
"""


def scheduled_repository(root):
    """An ensemble, two models with `sequence_batching`, and an ensemble over one of those."""
    versions = {"1/model.onnx": scale(2), "2/model.onnx": scale(3)}
    model_folder(root / "scale", "version_policy { all {} }", versions)
    model_folder(root / "head", None, {"1/model.onnx": dense()})
    (model_folder(root / "ensemble", ENSEMBLE, {"labels.txt": "a\nb\nc"}) / "3").mkdir()
    hundred = {"initial_state/hundred": np.float32([100]).tobytes()}
    model_folder(root / "sum", IMPLICIT_STATE, {"1/model.onnx": COUNTER, **hundred})
    model_folder(root / "controlled", CONTROLS, {"1/model.onnx": CONTROLLED})
    model_folder(root / "over_state", OVER_STATE, {})
    return root
