"""Score the photos of a folder with an image model. Needs the images extra."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from shapeserve.errors import (
    EngineFailed,
    InferenceFailed,
    InvalidRequest,
    ShapeMismatch,
    TooLarge,
    quote,
)
from shapeserve.runtime.program import Program
from shapeserve.tasks.classes import best_first, scores
from shapeserve.tasks.images.classifier import Classifier
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.images.photo import Photo
from shapeserve.tasks.offline.photo_folder import PhotoFolder
from shapeserve.tasks.offline.scorer import Scored
from shapeserve.tasks.tables.results import Results
from shapeserve.tasks.tables.table import Table
from shapeserve.tensors.dtypes import Array
from shapeserve.tensors.signature import Labels


class PhotoScorer:
    """Each photo runs alone, since on one thread a batch of them is no quicker."""

    most_rows = 8

    def __init__(
        self,
        program: Program,
        described: ImageDescription,
        outputs: Sequence[str] | None,
        labels: Labels,
        top: int | None,
        max_pixels: int,
    ) -> None:
        """A classifier gives its `top` labels, unless `outputs` are asked for."""
        self._classifier = classifier = None if outputs else described.classifier
        if top and classifier is None:
            why = "--output is given" if outputs else described.why_no_labels
            raise InvalidRequest(f"--top is for labels, but {why}")
        self._program, self._described, self._labels = program, described, labels
        self._top, self._max_pixels = top or 1, max_pixels
        self._outputs = program.signature.select_outputs(
            [classifier.output] if classifier else outputs
        )
        self.vectors: Collection[str] = [name for name in self._outputs if name not in labels]

    def score(self, table: Table) -> Scored:
        rows, bad = {}, {}
        for at, (path, name) in enumerate(
            zip(cast(PhotoFolder, table).paths, table.column(0), strict=True)
        ):
            try:
                outputs = self._run(path, name)
            except EngineFailed:
                raise
            except (InvalidRequest, TooLarge, ShapeMismatch, InferenceFailed) as error:
                is_named = isinstance(error, InvalidRequest | TooLarge)
                bad[at] = table.bad_row(
                    at, 0, str(error) if is_named else f"{quote(name)}: {error}"
                )
                continue
            if self._classifier:
                rows[at] = self._best(self._classifier, outputs[self._classifier.output])
            else:
                rows[at] = Results.of(outputs, 1, self._program.signature, self._labels)
        return Scored(
            Results.joined([*rows.values()]) if rows else None, np.array([*rows], int), bad
        )

    def _run(self, path: Path, name: str) -> dict[str, Array]:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InvalidRequest(f"cannot read {quote(name)}: {error.strerror}") from None
        tensor = Photo(data, self._described, self._max_pixels, quote(name)).tensor()
        self._program.signature.check(feeds := {self._described.input.name: tensor})
        outputs = self._program.run(feeds, self._outputs)
        if self._classifier and not np.isfinite(outputs[self._classifier.output]).all():
            raise InferenceFailed("the model gave NaN or infinity")
        return outputs

    def _best(self, classifier: Classifier, output: Array) -> Results:
        [logits] = classifier.rows(output, 1)
        [values], columns = scores(logits[None], classifier.activation), {}
        for rank, at in enumerate(best_first(logits, self._top), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            columns[f"label{suffix}"] = np.array([classifier.labels[at]], object)
            columns[f"score{suffix}"] = values[at : at + 1]
        return Results(columns)
