"""One model's stored record as it is being edited, and what must happen when it is stored."""

from dataclasses import dataclass
from typing import Any

from shapeserve.serving.lifecycle.base_entry import BaseEntry
from shapeserve.serving.lifecycle.served_model import LoadedModel
from shapeserve.serving.state.schema import Record, Traffic


@dataclass
class PendingChange:
    record: Record
    previous: LoadedModel | None  # a loaded model to start from
    loaded: LoadedModel | None = None  # one that serves as it is, if it becomes the default
    forgets: bool = False  # whether the record is deleted
    ends_jobs: bool = False
    must_load: bool = False  # even if the default version stays what it is
    makes_resident: bool = False
    checks_older: bool = False  # whether the other versions must load too

    def update(self, **fields: Any) -> None:
        self.record = self.record.model_copy(update=fields)

    def drop_uploads(self, *numbers: int) -> None:
        record = self.record
        for field in "uploads", "resizes", "archives":
            kept = {n: item for n, item in getattr(record, field).items() if n not in numbers}
            self.update(**{field: kept})
        self.update(staged=[number for number in record.staged if number not in numbers])

    def drop_versions(self) -> None:
        """Forget all that is stored by version, when the numbers come to mean other files."""
        self.update(uploads={}, resizes={}, archives={}, withdrawn=[], staged=[], traffic=Traffic())

    def drop_import(self) -> None:
        if self.record.imported and self.record.imported.files:
            self.drop_versions()
        self.update(imported=None)

    def end_split(self) -> None:
        self.update(traffic=self.record.traffic.model_copy(update={"split": {}}))

    def serve_again(self, entry: BaseEntry) -> None:
        self.must_load, self.makes_resident = entry.failure is not None, True
        if not (self.record.unloaded or self.must_load):
            self.update(withdrawn=[])  # a rollback outlasts an unload, and a retry
        self.update(unloaded=False)
