"""The tuned FastAPI app, for photos."""

from pathlib import Path

import orjson
from common import SETUP, Engine
from fastapi_app import fork_workers, serve
from photo_labels import Labeller

if __name__ == "__main__":
    fork_workers()
    labeller = Labeller(Path(SETUP.model), Engine().run)
    serve(lambda body: orjson.dumps({"results": [labeller.labels(body)]}), SETUP.pool)
