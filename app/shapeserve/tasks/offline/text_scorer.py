"""Score a column of texts, or two columns of pairs, with a text model."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from shapeserve.errors import InvalidRequest
from shapeserve.graph.columns import ColumnFacts
from shapeserve.tasks.classes import scores
from shapeserve.tasks.offline.scorer import Scored
from shapeserve.tasks.tables.feeds import good_rows
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.results import Results, distinct
from shapeserve.tasks.tables.table import Table
from shapeserve.tasks.text.model import TextModel
from shapeserve.tasks.text.program import MAX_PADDED_LENGTH, Tokens
from shapeserve.tasks.text.results import embeddings
from shapeserve.tasks.text.tokenizer import Limit, Text
from shapeserve.tensors.dtypes import STRING, Array
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, TensorSpec

_RUN_TOKENS = 512
_TEXTS, _EMBEDDING = "texts", "embedding"


def text_layout(columns: Sequence[str]) -> Layout:
    signature = Signature([TensorSpec(_TEXTS, STRING, Shape([-1, len(columns)]))], [])
    return Layout(signature, ColumnFacts(), columns)


class TextScorer:
    most_rows = 256
    vectors: Collection[str] = (_EMBEDDING,)

    def __init__(
        self, model: TextModel, columns: Sequence[str], prompt_name: str | None, *, truncate: bool
    ) -> None:
        self._program, self._tokenizer = model.program, model.tokenizer
        self._described = described = model.program.description
        counts = {"embed": [1], "rerank": [2], "classify": [1, 2]}[described.task]
        if len(set(columns)) != len(columns) or len(columns) not in counts:
            wanted = " or ".join(("once", "twice, for a pair")[count - 1] for count in counts)
            raise InvalidRequest(f"the model's task is {described.task}, so give --text {wanted}")
        self._prompt = self._tokenizer.prompt(prompt_name)
        self._limit = Limit(truncate or bool(described.truncate))
        self.layout = text_layout(columns)

    def score(self, table: Table) -> Scored:
        [source] = sources = self.layout.sources(table)
        feeds, positions, bad = good_rows(table, self.layout, sources)
        tokens: dict[int, Tokens] = {}
        for at, cells in zip(positions.tolist(), feeds.get(_TEXTS, ()), strict=True):
            try:
                tokens[at] = self._tokens(cells[0] if len(cells) == 1 else (cells[0], cells[1]))
            except InvalidRequest as error:
                bad[at] = table.bad_row(at, source.indices[-1], str(error))
        rows: dict[int, Array] = {}
        for run in self._runs(tokens):
            for at, row in zip(run, self._program.run([tokens[at] for at in run]), strict=True):
                if np.isfinite(row).all():
                    rows[at] = row
                else:
                    bad[at] = table.bad_row(at, None, "the model gave NaN or infinity")
        good = sorted(rows)
        results = self._results(np.stack([rows[at] for at in good])) if good else None
        return Scored(results, np.array(good, int), bad)

    def _tokens(self, text: Text) -> Tokens:
        if not "".join(text):
            raise InvalidRequest("the text is empty")
        try:
            return self._tokenizer.encode([text], self._prompt, self._limit, "", 0)[0].tokens
        except InvalidRequest as error:
            why = str(error).partition(" ")[2]
            if "tokens" in error.details:
                why = f"{why.partition(';')[0]}; shorten it, or add --truncate"
            raise InvalidRequest(f"the text {why}") from None

    def _runs(self, tokens: dict[int, Tokens]) -> Iterator[list[int]]:
        """Longest first, so that the texts of a run need little padding."""
        run: list[int] = []
        merging, longest = self._program.merging, 0
        for at in sorted(tokens, key=lambda at: -tokens[at].shape[1]):
            length = self._described.fixed_length or tokens[at].shape[1]
            may_pad = merging in ("left", "right") and longest <= MAX_PADDED_LENGTH
            may_join = merging != "alone" and (may_pad or length == longest)
            if run and not (may_join and longest * (len(run) + 1) <= _RUN_TOKENS):
                yield run
                run = []
            longest = longest if run else length
            run.append(at)
        if run:
            yield run

    def _results(self, rows: Array) -> Results:
        described = self._described
        if described.task == "embed":
            vectors = embeddings(rows, described.dimensions, normalize=described.normalizes)
            return Results({_EMBEDDING: vectors})
        values = scores(rows, described.activation)
        if described.task == "rerank":
            return Results({"score": values[:, 0]})
        best = np.array(described.labels, object)[rows.argmax(1)]
        return Results({"label": best, "scores": values}, {"scores": distinct(described.labels)})
