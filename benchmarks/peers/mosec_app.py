"""mosec: one stage, since a second would add a hop between processes."""

import os

from common import HOST, SETUP, Engine, decode, encode
from mosec import Server, Worker


class Model(Worker):
    deserialize = staticmethod(decode)
    serialize = staticmethod(encode)

    def __init__(self) -> None:
        super().__init__()
        engine = Engine()
        self._run = engine.run_batch if SETUP.batch > 1 else engine.run

    def forward(self, data):
        return self._run(data)


if __name__ == "__main__":
    os.environ.update(
        MOSEC_ADDRESS=HOST,
        MOSEC_PORT=str(SETUP.port),
        MOSEC_TIMEOUT="30000",
        MOSEC_LOG_LEVEL="error",
    )
    server = Server()
    # 1 ms is the shortest wait: 0 means the default of 10.
    server.append_worker(Model, num=SETUP.workers, max_batch_size=SETUP.batch, max_wait_time=1)
    server.run()
