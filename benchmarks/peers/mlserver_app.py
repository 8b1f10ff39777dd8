"""MLServer. Its batching needs the V2 route; without batching, a custom endpoint is faster."""

import asyncio
from typing import Annotated

import uvloop
from common import HOST, SETUP, Engine
from fastapi import Body, Response
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.handlers import custom_handler
from mlserver.types import InferenceRequest, InferenceResponse


class Model(MLModel):
    async def load(self) -> bool:
        self._engine = Engine()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        output = self._engine.run({i.name: NumpyCodec.decode_input(i) for i in payload.inputs})
        outputs = [NumpyCodec.encode_output("output", output)]
        return InferenceResponse(model_name=self.name, outputs=outputs)

    @custom_handler(rest_path="/predict")
    async def answer(self, body: Annotated[bytes, Body()]) -> Response:
        return Response(self._engine.answer(body), media_type="application/json")


async def serve() -> None:
    settings = Settings(
        host=HOST,
        http_port=SETUP.port,
        grpc_port=0,  # it cannot be turned off; this is any free port of `host`
        metrics_endpoint=None,
        debug=False,
        gzip_enabled=False,
        parallel_workers=SETUP.workers if SETUP.workers > 1 else 0,  # 0 runs in the front process
    )
    settings._custom_rest_server_settings = {"timeout_keep_alive": 60}
    batching = {"max_batch_size": SETUP.batch, "max_batch_time": 0.005} if SETUP.batch > 1 else {}
    model = ModelSettings(name="model", implementation="mlserver_app.Model", **batching)
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(serve())
