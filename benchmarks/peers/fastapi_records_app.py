"""The tuned FastAPI app, for records. It checks nothing, and picks the columns by name."""

from operator import itemgetter

import numpy as np
import orjson
from common import SETUP, Engine
from fastapi_app import fork_workers, serve

if __name__ == "__main__":
    fork_workers()
    session, columns = Engine().session, itemgetter(*SETUP.columns)

    def answer(body: bytes) -> bytes:
        rows = np.array([*map(columns, orjson.loads(body)["records"])], np.float32)
        labels, scores = (each.tolist() for each in session.run(None, {"x": rows}))
        records = [{"label": a, "probabilities": b} for a, b in zip(labels, scores, strict=True)]
        return orjson.dumps({"records": records})

    serve(answer)
