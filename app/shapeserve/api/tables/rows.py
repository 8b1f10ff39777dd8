"""The part of a `/predict` call that reads a table, and writes a row of results for each row."""

import asyncio
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, cast

from shapeserve.api.core.by_rows import require_rows_in_front
from shapeserve.api.core.replies import Reply, json_reply
from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.tables.bodies import TableFile
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.serving.scheduling.turns import Turns
from shapeserve.serving.servable import Servable
from shapeserve.tasks.tables.extra import require_arrow
from shapeserve.tasks.tables.feeds import all_rows
from shapeserve.tasks.tables.formats import ARROW, BY_MEDIA_TYPE, CSV, PARQUET, Format
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.tables.record_template import RecordReply, RecordTemplate
from shapeserve.tasks.tables.record_writing import record_list
from shapeserve.tasks.tables.results import Results
from shapeserve.tasks.tables.table import Table
from shapeserve.tensors.signature import Tensors
from shapeserve.wire import Body
from shapeserve.wire.limits import Limits

_WRITTEN: dict[Format, str] = {"csv": f"{CSV}; charset=utf-8", "parquet": PARQUET, "arrow": ARROW}
_NOT_WRITTEN = ("text/tab-separated-values", "application/vnd.apache.arrow.file")
_WEIGHT = re.compile(r";\s*q=([01](?:\.\d*)?)")


def layout_of(servable: Servable) -> Layout:
    return cast(Served, servable).layout


@lru_cache(maxsize=256)
def accepted_format(accept: bytes) -> Format | None:
    """None unless `Accept` puts a table's format before JSON."""
    best: tuple[float, Format | None] = 0, None
    for choice in accept.decode("latin-1").lower().split(","):
        kind = choice.partition(";")[0].strip()
        weight = float(found[1]) if (found := _WEIGHT.search(choice)) else 1
        is_known = kind == "application/json" or (
            kind in BY_MEDIA_TYPE and kind not in _NOT_WRITTEN
        )
        if is_known and weight > best[0]:
            best = weight, BY_MEDIA_TYPE.get(kind)
    return best[1]


class Rows:
    """It is a call's processor if a file is read or written, which is always done on a thread."""

    _turns: ClassVar[Turns] = Turns(2)

    def __init__(
        self, request: RequestContext, given: Table | TableFile | None, format: Format | None
    ) -> None:
        """With no table, the call decodes tensors. With no `format`, the reply has records."""
        self._given, self._format = given, format
        self._limits: Limits = request.admission.limits
        self._count: int | None = None
        self._empty_rows = 0
        self.has_table = given is not None
        self.has_file = format is not None or isinstance(given, TableFile)
        if format is not None:
            require_arrow("a reply as a table file")

    def processor(self, servable: Servable) -> "Rows | None":
        self._servable = servable if self.has_file else None
        return self if self.has_file else None

    def decode(self, servable: Servable) -> Tensors | TableFile:
        given, self._given = self._given, None
        assert given is not None
        return given if isinstance(given, TableFile) else self._feeds([given], layout_of(servable))

    def template(self, body: Body, servable: Servable) -> RecordTemplate | None:
        if self.has_file or self._count != 1:
            return None
        reply = RecordReply(_envelope(servable), servable.signature, servable.labels)
        return RecordTemplate.learn(body, layout_of(servable), reply)

    async def preprocess(self, decoded: Tensors | TableFile) -> Tensors:
        if not isinstance(decoded, TableFile):
            return decoded
        assert self._servable is not None
        layout = layout_of(self._servable)
        async with self._turns.taken(may_shed=True):
            return await asyncio.to_thread(
                lambda: self._feeds(decoded.tables(layout, self._limits), layout)
            )

    async def postprocess(self, results: Tensors) -> Tensors | Reply:
        if self._format is None:
            return results
        assert self._servable is not None
        async with self._turns.taken(may_shed=False):
            return await asyncio.to_thread(self._file_reply, self._servable, results, self._format)

    def encode(self, servable: Servable, results: Tensors | Reply) -> Reply:
        reply = results if isinstance(results, Reply) else self._records(servable, results)
        if self._empty_rows:
            return reply._replace(
                headers=(*reply.headers, (b"x-empty-rows", b"%d" % self._empty_rows))
            )
        return reply

    def _feeds(self, tables: Iterable[Table], layout: Layout) -> Tensors:
        feeds, self._count, self._empty_rows = all_rows(tables, layout, self._limits)
        return feeds

    def _results(self, servable: Servable, outputs: Tensors) -> Results:
        require_rows_in_front(servable, outputs)
        count = self._count or next(iter(getattr(next(iter(outputs.values())), "shape", ())), 1)
        return Results.of(outputs, count, servable.signature, servable.labels)

    def _records(self, servable: Servable, outputs: Tensors) -> Reply:
        records = record_list(self._results(servable, outputs))
        return json_reply(_envelope(servable) | {"records": records})

    def _file_reply(self, servable: Servable, outputs: Tensors, format: Format) -> Reply:
        from shapeserve.tasks.tables.arrow_writing import write_results

        body = write_results(self._results(servable, outputs), format)
        return Reply(body, ((b"content-type", _WRITTEN[format].encode()),))


def _envelope(servable: Servable) -> dict[str, Any]:
    return {"model": servable.id, "version": servable.version}
