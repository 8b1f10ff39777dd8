"""LitServe. Bodies reach the workers as bytes, which cross processes faster than lists do."""

from dataclasses import dataclass, field
from typing import Annotated

import litserve
from common import HOST, SETUP, Engine, decode, encode
from fastapi import Depends, Request, Response


@dataclass
class Body:
    content: bytes = field(repr=False)  # LitServe formats each request, even with logs off


async def read(request: Request) -> Body:
    return Body(await request.body())


class Model(litserve.LitAPI):
    def setup(self, device: str) -> None:
        engine = Engine()
        self._run = engine.run_batch if SETUP.batch > 1 else engine.run

    def decode_request(self, request: Annotated[Body, Depends(read)]):
        return decode(request.content)

    def predict(self, feeds):
        return self._run(feeds)

    def encode_response(self, output):
        return Response(encode(output), media_type="application/json")


if __name__ == "__main__":
    # With no timeout, its batching loop polls without a pause and takes a core.
    model = Model(max_batch_size=SETUP.batch, batch_timeout=0.005 if SETUP.batch > 1 else 0)
    # `fast_queue=True` changes nothing in this version: it sets a misspelt field.
    server = litserve.LitServer(
        model, accelerator="cpu", workers_per_device=SETUP.workers, timeout=False
    )
    server.run(
        HOST,
        SETUP.port,
        log_level="error",
        generate_client_file=False,
        access_log=False,
        timeout_keep_alive=60,
    )
