"""The `results` of a reply that classifies: for each item, its labels and scores, best first."""

from collections.abc import Sequence
from typing import Any

from shapeserve.tasks.classes import Activation, best_first, scores
from shapeserve.tensors.dtypes import Array
from shapeserve.wire.json_reply import encode_rows

USUAL_TOP = 5
_ELEMENTS_A_LABEL = 16  # it takes as long to encode as so many numbers


def labelled(rows: Array, labels: Sequence[str], activation: Activation, top: int | None) -> Any:
    values = scores(rows, activation)

    def best(start: int, end: int) -> list[list[dict[str, Any]]]:
        return [
            [{"label": labels[at], "score": float(row[at])} for at in best_first(logits, top)]
            for row, logits in zip(values[start:end], rows[start:end], strict=True)
        ]

    return encode_rows(len(rows), _ELEMENTS_A_LABEL * min(top or len(labels), len(labels)), best)
