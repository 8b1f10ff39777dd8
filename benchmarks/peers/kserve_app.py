"""KServe's V1 route, which passes bytes through. Its batcher is a Kubernetes sidecar."""

import asyncio
import logging
from functools import partialmethod

import kserve
import uvloop
from common import HOST, SETUP, Engine
from kserve.protocol.rest.multiprocess.server import RESTServerProcess
from kserve.protocol.rest.server import RESTServer


class Model(kserve.Model):
    def __init__(self) -> None:
        super().__init__("model")
        self.ready = True
        if SETUP.workers == 1:
            self._load()

    def __setstate__(self, state: dict) -> None:
        """Workers get the model pickled, and a session cannot be."""
        self.__dict__.update(state)
        self._load()

    def _load(self) -> None:
        self._engine = Engine()
        logging.disable(logging.INFO)  # it logs each request twice

    async def predict(self, payload: bytes, headers: dict | None = None) -> bytes:
        return self._engine.answer(payload)


def keep_to_loopback() -> None:
    """KServe binds every interface, and has no setting for that."""
    construct = RESTServer.__init__

    def construct_on_loopback(self, *arguments, **options) -> None:
        construct(self, *arguments, **options)
        self.config.host = HOST

    RESTServer.__init__ = construct_on_loopback


if __name__ == "__main__":
    keep_to_loopback()
    # It kills a worker that takes over 5 s to import KServe and load the model.
    RESTServerProcess.is_alive = partialmethod(RESTServerProcess.is_alive, timeout=120)
    uvloop.install()  # a lone worker would otherwise run on asyncio's loop
    asyncio.set_event_loop(uvloop.new_event_loop())
    server = kserve.ModelServer(
        http_port=SETUP.port, workers=SETUP.workers, enable_grpc=False, enable_latency_logging=False
    )
    server.start([Model()])
