"""What a job needs of a model."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from shapeserve.tasks.tables.results import Results
from shapeserve.tasks.tables.table import BadRow, Table
from shapeserve.tensors.dtypes import Array


class Scored(NamedTuple):
    results: Results | None  # None if no row is good
    positions: Array  # of the good rows in the table, in order
    bad: dict[int, BadRow]  # every other row, by position


class Scorer(Protocol):
    most_rows: int  # to be given at once; few enough that all cores stay busy to the end
    vectors: Collection[str]  # outputs that stay one column of lists, where the format has them

    def score(self, table: Table) -> Scored:
        """Called from several threads at once. Raises only for what no one row is to blame for."""
