"""The model that Triton's Python backend loads."""

import triton_python_backend_utils as triton
from common import SETUP, Engine


class TritonPythonModel:
    def initialize(self, arguments: dict) -> None:
        step = getattr(SETUP, "steps", {}).get(arguments["model_name"])
        self._engine = Engine(step[0]) if step else Engine()

    def execute(self, requests: list) -> list:
        feeds = [{each.name(): each.as_numpy() for each in r.inputs()} for r in requests]
        return [
            triton.InferenceResponse([triton.Tensor("output", output)])
            for output in self._engine.run_batch(feeds)
        ]
