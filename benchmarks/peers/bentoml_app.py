"""BentoML. Its batching needs a typed API; without batching, a mounted route is faster."""

import bentoml
from common import SETUP, Engine, arrays
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


async def predict(request: Request) -> Response:
    reply = bentoml.get_current_service().engine.answer(await request.body())
    return Response(reply, media_type="application/json")


@bentoml.service(
    workers=SETUP.workers, metrics={"enabled": False}, logging={"access": {"enabled": False}}
)
@bentoml.asgi_app(Starlette(routes=[Route("/predict", predict, methods=["POST"])]))
class Model:
    def __init__(self) -> None:
        self.engine = Engine()

    @bentoml.api(batchable=True, max_batch_size=max(SETUP.batch, 2))
    def batched(self, requests: list[dict]) -> list[dict]:
        outputs = self.engine.run_batch([arrays(request) for request in requests])
        return [{"output": output.tolist()} for output in outputs]
