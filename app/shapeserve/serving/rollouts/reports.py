"""How a shadow has done. Each process keeps its counts in a file, and a reader adds them up."""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from shapeserve.files import list_folder, replace_file
from shapeserve.serving.state.store import read_errors
from shapeserve.tensors.difference import Difference, add_up


class Report(BaseModel):
    """It holds counts, times and differences, and nothing that a caller sent or got."""

    compared: int = 0
    skipped: int = 0
    errors: dict[str, int] = {}  # by code
    serving_seconds: float = 0  # of the requests that were compared
    shadow_seconds: float = 0
    outputs: dict[str, Difference] = {}

    def __add__(self, other: "Report") -> "Report":
        return Report(
            compared=self.compared + other.compared,
            skipped=self.skipped + other.skipped,
            errors=Counter(self.errors) + Counter(other.errors),
            serving_seconds=self.serving_seconds + other.serving_seconds,
            shadow_seconds=self.shadow_seconds + other.shadow_seconds,
            outputs={
                # These would give away the size of a caller's own results.
                name: replace(total, squares=0, scale=0)
                for name, total in add_up(self.outputs, other.outputs).items()
            },
        )


class ReportFile:
    """This process's part of one report."""

    def __init__(self, folder: Path) -> None:
        self._path, self._written = folder / f"{secrets.token_hex(8)}.json", Report()
        self.report, self.turned_away = Report(), 0  # a plain count, since real requests add to it

    def write(self) -> None:
        """Blocks. If it fails, the next write has all that this one had."""
        if (report := self.report + Report(skipped=self.turned_away)) != self._written:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(self._path, report.model_dump_json().encode(), durable=False)
                self._written = report


def read_report(folder: Path) -> Report:
    total = Report()
    with read_errors():
        for path in list_folder(folder):
            with suppress(FileNotFoundError, ValidationError):  # a power cut may leave one empty
                if path.suffix == ".json":
                    total += Report.model_validate_json(path.read_bytes())
    return total
