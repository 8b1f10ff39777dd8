"""Run a model on the data in this process, and time what comes before and after its engine."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from time import perf_counter
from typing import Any, cast

import numpy as np

from shapeserve.cli.inputs import decode_tensors
from shapeserve.cli.measuring.data import DataOptions
from shapeserve.cli.options import read_file
from shapeserve.cli.scorers import OpenModel
from shapeserve.engine import Engine, RunControl
from shapeserve.errors import InferenceFailed, InvalidRequest
from shapeserve.graph.inputs.values import id_counts
from shapeserve.runtime.batching.axes import Axes
from shapeserve.runtime.samples import made_up_feeds, spread_out
from shapeserve.serving.sources.external_data import model_bytes
from shapeserve.tasks.images.preprocessing import MAX_PIXELS
from shapeserve.tasks.offline.scorer import Scorer
from shapeserve.tasks.offline.text_scorer import TextScorer
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.tasks.tables.feeds import raise_first
from shapeserve.tasks.tables.records import from_columns
from shapeserve.tasks.tables.table import Table
from shapeserve.tasks.text.model import TextModel
from shapeserve.tasks.text.sentences import sample_texts
from shapeserve.tensors.signature import Tensors, Value
from shapeserve.wire.json_reply import dumps, encode_outputs

MADE_UP_BATCHES = 8
SHORT_SECONDS, _MOST_PASSES = 0.5, 20


@dataclass
class Times:
    preprocess: float = 0.0
    run: float = 0.0
    postprocess: float = 0.0
    rows: int = 0


class _TimedEngine:
    """Stands in for an engine. The time since the last mark counts as preprocessing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.times, self.marked = engine, Times(), perf_counter()
        self.first_feeds: list[Tensors] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(
        self, feeds: Tensors, outputs: Sequence[str], control: RunControl | None = None
    ) -> list[Value]:
        self.times.preprocess += perf_counter() - self.marked
        if not self.first_feeds:  # a first run is slow
            self._engine.run(feeds, outputs, control)
        if len(self.first_feeds) < MADE_UP_BATCHES:
            self.first_feeds.append(feeds)
        started = perf_counter()
        results = self._engine.run(feeds, outputs, control)
        self.marked = perf_counter()
        self.times.run += self.marked - started
        return results


class LocalModel:
    def __init__(
        self, model: OpenModel, data: DataOptions, *, may_make_up_text: bool = True
    ) -> None:
        self.model, self.data = model, data
        self.size: int | None = model_bytes(model.spec.file)
        self.text: TextModel | None = None
        if data.kind == "texts":
            self.text = model.text_model()
        elif data.kind == "made-up" and may_make_up_text and model.may_take_text:
            with suppress(InvalidRequest):  # then it gets tensors
                self.text = model.text_model()
        self.labels: Mapping[str, Sequence[object]] = model.program.signature.labels(model.labels)
        if not self.text and (labels := model.photo_labels):
            self.labels = {**self.labels, "labels": labels}
        own = self.text.program.engine if self.text else model.program.engine
        self._engine = _TimedEngine(own)
        self._program = replace(model.program, engine=cast(Engine, self._engine))

    @property
    def times(self) -> Times:
        return self._engine.times

    @property
    def seconds(self) -> float:
        return self.times.run

    @property
    def rows(self) -> int:
        return self.times.rows

    @property
    def takes_text(self) -> bool:
        return self.text is not None

    @property
    def first_feeds(self) -> list[Tensors]:
        """What the engine got in its first few runs."""
        return self._engine.first_feeds

    def made_up(self) -> list[Tensors]:
        program, rng = self.model.program, np.random.default_rng(0)
        try:
            sample = program.find_sample().require()
            batches = [
                made_up_feeds(program.engine, program.signature, sample, rng)
                for _ in range(MADE_UP_BATCHES)
            ]
        except InferenceFailed as error:
            raise InvalidRequest(f"no made-up input ran: {error}", hint="give --data") from None
        counts = id_counts(program.origin.lookups)
        batches[1::2] = [spread_out(program.engine, each, counts, rng) for each in batches[1::2]]
        return batches

    def answers(self, made_up: Sequence[Tensors]) -> Iterator[Tensors]:
        """The outputs for one part of the data after another."""
        signature, path = self._program.signature, self.data.data
        if self.text or self.data.kind in ("rows", "photos"):
            yield from self._scores(*self._scorer())
        elif path is not None:
            body = read_file(path)
            yield self._run(lambda: decode_tensors(body, signature))
        else:
            for feeds in made_up:
                yield self._run(lambda: (signature.convert(feeds), None))  # noqa: B023

    def time_again(self, made_up: Sequence[Tensors]) -> None:
        """One short pass says little, so this keeps each stage's best time of several."""
        passes = [astuple(self.times)]
        may_repeat, end = str(self.data.data) != "-", perf_counter() + 2 * SHORT_SECONDS
        while (
            may_repeat
            and self.seconds < SHORT_SECONDS
            and perf_counter() < end
            and len(passes) < _MOST_PASSES
        ):
            self._engine.times = Times()
            deque(self.answers(made_up), 0)
            passes.append(astuple(self.times))
        self._engine.times = Times(*map(min, zip(*passes, strict=True)))

    def _run(self, decode: Callable[[], tuple[Tensors, list[str] | None]]) -> Tensors:
        signature, self._engine.marked = self._program.signature, perf_counter()
        feeds, wanted = decode()
        signature.check(feeds)
        results = self._program.run(feeds, signature.select_outputs(wanted))
        dumps(encode_outputs(results, signature))  # as the server would, for its time
        self.times.postprocess += perf_counter() - self._engine.marked
        self.times.rows += rows_of(feeds, self.model.batching.axes)
        return results

    def _scorer(self) -> tuple[Scorer, Iterator[Table]]:
        data, model = self.data, replace(self.model, program=self._program)
        if data.kind == "photos" and data.data:
            from shapeserve.tasks.offline.photo_folder import PhotoFolder

            photos = model.for_photos([*self._program.signature.outputs], None, MAX_PIXELS)
            return photos, PhotoFolder(data.data).pieces(1)
        scorer: Scorer
        if self.text:
            engine = cast(Engine, self._engine)
            text = replace(self.text, program=replace(self.text.program, engine=engine))
            texts = [
                [t] if isinstance(t, str) else t
                for t in sample_texts(text.program.description.task)
            ]
            columns = {str(at): [*cells] for at, cells in enumerate(zip(*texts, strict=True))}
            truncate = data.truncate or not data.text
            scorer = TextScorer(text, data.text or [*columns], data.prompt_name, truncate=truncate)
            if not data.text:
                return scorer, iter([from_columns(columns)])
            layout = scorer.layout
        else:
            scorer, layout = model.for_tables(None, None)
        require_arrow("reading a file of rows")
        from shapeserve.tasks.offline.reading import read_tables

        assert data.data
        assert data.format
        tables = read_tables(data.data, data.format, layout, (), data.reading)
        return scorer, (piece for table, _ in tables for piece in table.pieces(scorer.most_rows))

    def _scores(self, scorer: Scorer, tables: Iterator[Table]) -> Iterator[Tensors]:
        self._engine.marked = perf_counter()
        for table in first_rows(tables, self.data.rows):
            results, _, bad = scorer.score(table)
            raise_first([*table.unreadable, *bad.values()])
            self.times.postprocess += perf_counter() - self._engine.marked
            self.times.rows += len(table)
            if results is not None:
                yield dict(results.arrays)
            self._engine.marked = perf_counter()


def rows_of(feeds: Tensors, axes: Axes) -> int:
    arrays = {name: v for name, v in feeds.items() if isinstance(v, np.ndarray) and v.ndim}
    return next((array.shape[axes.get(name, 0)] for name, array in arrays.items()), 0) or 1


def first_rows(tables: Iterator[Table], most: int | None) -> Iterator[Table]:
    for table in tables:
        if most is not None and len(table) >= most:
            yield next(table.pieces(most))
            return
        if len(table):
            yield table
            most = most and most - len(table)
        else:
            raise_first(table.unreadable)
