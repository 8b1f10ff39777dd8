"""The results of a load: a model that is ready to serve, or a failure."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shapeserve.errors import InvalidRequest, ShapeserveError
from shapeserve.files import Stamp, stamp
from shapeserve.graph.int8 import Measured
from shapeserve.runtime.batching.padding import PaddingProbe
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.program import Program
from shapeserve.runtime.resize.variants import Variant
from shapeserve.runtime.samples import Sample
from shapeserve.serving.cache.prepared_copy import PreparedCopy
from shapeserve.serving.hooks import Hooks
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.residency import Size, Slot
from shapeserve.serving.lifecycle.served_text import ServedText
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.scheduling.scheduler import Scheduler
from shapeserve.serving.sequences.state import Stateful, StateLayout
from shapeserve.serving.servable import Cancel, Lease, Servable
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.images.files import NEEDS_DESCRIPTION
from shapeserve.tasks.tables.layout import Layout
from shapeserve.tasks.text.description import Description
from shapeserve.tasks.text.model import TextModel
from shapeserve.tasks.text.options import Task
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.tensors.spec import InputSpec

_QUIET_NS = 500_000_000
_RETRY_SECONDS = 1.0


class WatchedFiles(dict[Path, Stamp]):
    """The files that a load read besides the model's own, such as external data and labels."""

    def have_changed(self) -> bool:
        """Only once they have stopped changing, since a copy may be under way."""
        try:
            stamps = {path: stamp(path) for path in self}
        except OSError:
            return False  # the next poll asks again
        newest = max((found[3] for found in stamps.values() if found), default=0)
        return stamps != self and abs(time.time_ns() - newest) > _QUIET_NS


@dataclass(eq=False)
class LoadFailure(Exception):
    error: ShapeserveError
    watched: WatchedFiles = field(default_factory=WatchedFiles)
    retry_at: float | None = None  # if its cause may pass, as a failed read or a lack of memory may

    def __post_init__(self) -> None:
        super().__init__(self.error, self.watched, self.retry_at)  # so that it can be pickled

    @property
    def is_due(self) -> bool:
        return self.retry_at is not None and time.monotonic() > self.retry_at

    def is_stale(self) -> bool:
        return self.is_due or self.watched.have_changed()


def retry_time(started: float) -> float:
    """A load that keeps failing takes at most a tenth of the time."""
    now = time.monotonic()
    return now + max(_RETRY_SECONDS, 10 * (now - started))


class Trial(NamedTuple):
    """What came of a trial load in another process."""

    watched: WatchedFiles
    copy_folder: Path | None  # None if the cache could not take the prepared copy

    def is_stale(self) -> bool:
        is_gone = self.copy_folder is not None and not self.copy_folder.exists()
        return is_gone or self.watched.have_changed()


@dataclass(frozen=True)
class Summary:
    """What callers are told about a model. It outlasts an eviction."""

    signature: Signature
    labels: dict[str, tuple[str, ...]]  # from the settings, by output
    batching: Verdict
    padding: Verdict | None  # if the settings ask for it
    variant: Variant
    device: str
    provider: str
    cpu_operators: list[str]
    is_encrypted: bool
    has_hooks: bool
    columns: dict[str, tuple[str, ...]]  # from the settings or the metadata, by input
    notice: str | None
    text: Description | None
    why_no_text: str | None  # if it has a tokenizer and takes tokens
    image: ImageDescription | None
    why_no_image: str | None  # if something describes its photos
    int8: Measured | None
    state: StateLayout | None

    @property
    def is_stateful(self) -> bool:
        return self.state is not None


@dataclass(frozen=True)
class LoadedPipeline:
    """What a pipeline has of its own. It may have no steps, and only a `handle` hook."""

    spec: LoadSpec
    watched: WatchedFiles
    hooks: Hooks | None

    @cached_property
    def models(self) -> list[tuple[str, str | None]]:
        """Each step's id and pinned version. Every request reads them, and settings are slow."""
        return [(step.model, step.pinned) for step in self.spec.settings.steps]

    def is_stale(self) -> bool:
        return self.watched.have_changed()


@dataclass(frozen=True)
class LoadedModel:
    spec: LoadSpec
    watched: WatchedFiles
    program: Program
    summary: Summary
    batching: Verdict
    sample: Sample
    example: Sample  # the same, or only the inputs with which a caller starts a sequence
    padding: PaddingProbe | None
    hooks_source: bytes
    hooks: Hooks | None
    text: TextModel | None
    latency_program: Program | None = None  # the same, on more threads
    copy: PreparedCopy | None = None
    why_uncached: str | None = None  # if it has no copy
    size: Size = field(default_factory=Size)
    is_outdated: bool = False  # it was accepted earlier, and stands in for files that do not load

    def is_stale(self) -> bool:
        is_spoilt = self.copy is not None and self.copy.has_changed()
        return self.is_outdated or is_spoilt or self.watched.have_changed()

    def resized_to(self, program: Program) -> "LoadedModel":
        """A starting point for the next load, so that it need not repeat this resize."""
        same_engine = program.engine is self.program.engine
        batching = self.batching if same_engine else Verdict(False, "", final=False)
        return replace(self, program=program, batching=batching)


class ServedModel:
    """One version of a model with its queue. This is the `Servable` that requests reach."""

    def __init__(
        self,
        id: str,
        version: str,
        loaded: LoadedModel,
        scheduler: Scheduler,
        slot: Slot,
        meter: Meter,
        text: ServedText | None,
        max_state_bytes: int,
    ) -> None:
        self.id, self.version, self.loaded, self._text = id, version, loaded, text
        self.signature, self.settings = loaded.summary.signature, loaded.spec.settings
        self.hooks, self.meter, self.summary = loaded.hooks, meter, loaded.summary
        self.labels = self.signature.labels(loaded.summary.labels)
        self.batch_axes = loaded.batching.axes  # those that are not axis 0
        self.leases, self.last_used = 0, slot.last_used
        self.check_room, self.is_stateful = scheduler.check_room, self.summary.is_stateful
        self.submit: Callable[..., Cancel] = scheduler.submit
        if self.summary.state is not None:
            self.submit = Stateful(id, self.summary.state, scheduler.submit, max_state_bytes).submit

    async def example(self) -> Sample:
        return self.loaded.example

    def infer_shapes(
        self, specs: Sequence[InputSpec], values: Mapping[str, object], row_by_row: bool | None
    ) -> list[TensorSpec]:
        outputs = self.loaded.program.infer_shapes(specs, values, row_by_row)
        return [spec for spec in outputs if spec.name in self.signature.outputs]

    def text(self, task: Task) -> ServedText:
        if self._text is None and self.loaded.summary.image:
            raise InvalidRequest(
                f"model {self.id!r} takes photos, not text",
                hint="send a photo's bytes as the body, or as a file of a form; in Python, give "
                "a Path or bytes. No path or URL is fetched",
            )
        if self._text is None:
            why = self.loaded.summary.why_no_text or (
                "that needs an input 'input_ids', and tokenizer.json and config.json beside it"
            )
            raise InvalidRequest(f"model {self.id!r} takes no text: {why}")
        if not (described := self._text.description).serves(task):
            raise InvalidRequest(f"model {self.id!r} cannot {task}: its task is {described.task}")
        return self._text

    def image(self) -> ImageDescription:
        if (summary := self.loaded.summary).image:
            return summary.image
        why = summary.why_no_image or NEEDS_DESCRIPTION
        if self._text is not None:
            why = 'it takes text, as JSON such as {"inputs": ["a text"]}'
        elif not summary.why_no_image and self.layout.width:
            why += "; send a table as the body itself, and not in a form"
        raise InvalidRequest(f"model {self.id!r} takes no photos: {why}")

    @cached_property
    def layout(self) -> Layout:
        return self.settings.layout(self.signature, self.loaded.program.origin.columns)

    def acquire(self) -> Lease:
        """It is its own lease, since an object for each request would slow a small model."""
        self.leases += 1
        return self

    renew = acquire

    @property
    def servable(self) -> Servable:
        return self

    def release(self) -> None:
        self.leases -= 1
        if not self.leases:
            self.last_used[0] = time.monotonic()
