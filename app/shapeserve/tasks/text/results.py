"""From the engine's rows to the vectors that callers get."""

import numpy as np

from shapeserve.tasks.text.head import LEAST_NORM
from shapeserve.tensors.dtypes import Array


def embeddings(rows: Array, dimensions: int | None, *, normalize: bool) -> Array:
    """Cut before they are normalised, so that shorter vectors have length 1 too."""
    rows = rows[:, :dimensions]
    if not normalize:
        return rows
    norms = np.sqrt(np.vecdot(rows, rows))[:, None]
    return np.asarray(rows / np.maximum(norms, LEAST_NORM))
