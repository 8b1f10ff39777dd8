"""Score tables on several threads, and write their rows in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shapeserve.errors import InvalidRequest, ShapeserveError, quote, suggest
from shapeserve.tasks.offline.reading import Tables
from shapeserve.tasks.offline.scorer import Scored, Scorer
from shapeserve.tasks.offline.writing import Kept, Writer, python_values
from shapeserve.tasks.tables.arrow import decoded
from shapeserve.tasks.tables.names import find_columns
from shapeserve.tasks.tables.results import Results
from shapeserve.tasks.tables.table import BadRow, Table
from shapeserve.tensors.dtypes import Array
from shapeserve.wire.json_reply import dumps

_PIECES_A_THREAD = 2  # that are read ahead


@dataclass
class Tally:
    scored: int = 0
    bad: int = 0
    empty: int = 0
    share: float = 0.0  # of the input; 0 if that is not known


class _Done(NamedTuple):
    rows: Any  # as the writer encoded them
    errors: Any
    tally: Tally


@dataclass(frozen=True)
class Job:
    scorer: Scorer
    writer: Writer
    errors: Writer | None  # takes the bad rows; without it, the first one stops the job
    kept: Sequence[str]  # columns to copy
    threads: int

    def run(self, tables: Tables, report: Callable[[Tally], object]) -> Tally:
        total, pool = Tally(), ThreadPoolExecutor(self.threads)
        try:
            for rows, errors, tally in self._in_order(pool, tables):
                if rows is not None:
                    self.writer.write(rows)
                if errors is not None and self.errors is not None:
                    self.errors.write(errors)
                total.scored, total.bad = total.scored + tally.scored, total.bad + tally.bad
                total.empty, total.share = total.empty + tally.empty, tally.share
                report(total)
        finally:
            pool.shutdown(cancel_futures=True)
        return total

    def _in_order(self, pool: ThreadPoolExecutor, tables: Tables) -> Iterator[_Done]:
        waiting: deque[Future[_Done]] = deque()
        before = 0.0
        for table, share in tables:
            rows = 0
            for piece in table.pieces(self.scorer.most_rows):
                rows += len(piece)
                reached = before + (share - before) * rows / max(len(table), 1)
                waiting.append(pool.submit(self._score, piece, reached))
                if len(waiting) > _PIECES_A_THREAD * self.threads:
                    yield waiting.popleft().result()
            before = share
        while waiting:
            yield waiting.popleft().result()

    def _score(self, table: Table, share: float) -> _Done:
        kept = _kept_columns(table, self.kept) if len(table) else {}
        scored = self.scorer.score(table) if len(table) else Scored(None, np.arange(0), {})
        rows = errors = None
        if bad := [*table.unreadable, *scored.bad.values()]:
            if self.errors is None:
                raise _stopped_by(min(bad, key=lambda row: row.number))
            errors = self.errors.encode(*error_rows(table.unit, _with_texts(table, scored.bad)))
            kept = {name: _taken(column, scored.positions) for name, column in kept.items()}
        if scored.results is not None:
            rows = self.writer.encode(_apart(kept, scored.results), scored.results)
        return _Done(rows, errors, Tally(len(scored.positions), len(bad), table.empty_rows, share))


def error_rows(unit: str, bad: Sequence[BadRow]) -> tuple[Kept, Results]:
    """The rows of an errors file."""
    places = {unit: [row.number for row in bad], "column": [row.column for row in bad]}
    texts = {"error": [row.why for row in bad], "content": [row.text for row in bad]}
    return places, Results({name: np.array(cells, object) for name, cells in texts.items()})


def _with_texts(table: Table, bad: dict[int, BadRow]) -> list[BadRow]:
    """All of the table's bad rows in order, each with its cells as a JSON object."""
    rows, at = [*table.unreadable], np.array([*bad], int)
    if bad:
        columns = [python_values(_taken(table.column(i), at)) for i in range(len(table.names))]
        for row, cells in zip(bad.values(), zip(*columns, strict=True), strict=True):
            given = {
                n: cell for n, cell in zip(table.names, cells, strict=True) if cell is not None
            }
            rows.append(row._replace(text=dumps(given).decode()))
    return sorted(rows, key=lambda row: row.number)


def _kept_columns(table: Table, names: Sequence[str]) -> Kept:
    found = find_columns(names, table.names)
    for name in names:
        if name not in found:
            hint = suggest(name, table.names, "columns")
            hint = "repeat the option for each column" if "," in name else hint
            raise InvalidRequest(f"there is no column {quote(name)} to keep", hint=hint)
    return {name: table.column(found[name]) for name in names}


def _apart(kept: Kept, results: Results) -> Kept:
    """A column such as the true `label` must not take the place of the model's."""

    def clashes(name: str) -> bool:
        return any(name == own or name.startswith(f"{own}.") for own in results.arrays)

    return {f"input.{name}" if clashes(name) else name: column for name, column in kept.items()}


def _taken(column: Any, positions: Array) -> Any:
    if isinstance(column, list):
        return [column[at] for at in positions.tolist()]
    return decoded(column).take(positions)


def _stopped_by(row: BadRow) -> ShapeserveError:
    error = row.error()
    return type(error)(f"{error}. To score the other rows, add --errors FILE", **error.details)
