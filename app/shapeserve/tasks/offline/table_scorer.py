"""Score rows whose columns are a model's inputs."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from shapeserve.errors import EngineFailed, InferenceFailed
from shapeserve.runtime.program import Program
from shapeserve.tasks.offline.scorer import Scored
from shapeserve.tasks.tables.feeds import PIECE_ROWS, good_rows
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.results import Results
from shapeserve.tasks.tables.table import Table
from shapeserve.tensors.signature import Labels, Tensors

_RUN_ELEMENTS = 1 << 20
_RUNS_A_PIECE = 256
_RESULT_ELEMENTS = 1 << 21


class TableScorer:
    vectors: Collection[str] = ()

    def __init__(
        self,
        program: Program,
        layout: Layout,
        outputs: Sequence[str],
        labels: Labels,
        batch_size: int,
    ) -> None:
        self._program, self._layout, self._outputs, self._labels = program, layout, outputs, labels
        dims = (spec.shape.dims[0] for spec in layout.inputs if spec.shape.dims)
        self._batch_size = min([batch_size, *(dim.high for dim in dims if dim.high)])
        sizes = (program.signature.outputs[name].shape.sizes or () for name in outputs)
        width = max(1, sum(abs(int(np.prod(each[1:]))) for each in sizes))
        most = min(PIECE_ROWS, _RUNS_A_PIECE * self._batch_size, _RESULT_ELEMENTS // width)
        self.most_rows = max(most, self._batch_size)

    def score(self, table: Table) -> Scored:
        feeds, positions, bad = good_rows(table, self._layout, self._layout.sources(table))
        row_size = max(1, sum(array[0].size for array in feeds.values()))
        step, parts = max(1, min(self._batch_size, _RUN_ELEMENTS // row_size)), []
        for start in range(0, len(positions), step):
            for at, outcome in self._run(feeds, start, min(start + step, len(positions))):
                if isinstance(outcome, Results):
                    parts.append(outcome)
                else:
                    bad[positions[at]] = table.bad_row(positions[at], None, outcome)
        good = np.delete(np.arange(len(table)), [*bad]) if bad else positions
        return Scored(Results.joined(parts) if parts else None, good, bad)

    def _run(self, feeds: Tensors, start: int, end: int) -> Iterator[tuple[int, Results | str]]:
        """A run that fails is halved, until the rows at fault have failed alone."""
        signature = self._program.signature
        signature.check(own := {name: array[start:end] for name, array in feeds.items()})
        try:
            if end - start > 1:
                outputs = self._program.execute_merged(own, self._outputs)
            else:
                outputs = self._program.run(own, self._outputs)
            results = Results.of(outputs, end - start, signature, self._labels)
        except EngineFailed:
            raise
        except InferenceFailed as error:
            if end - start == 1:
                yield start, str(error)
            else:
                yield from self._run(feeds, start, middle := (start + end) // 2)
                yield from self._run(feeds, middle, end)
        else:
            yield start, results
