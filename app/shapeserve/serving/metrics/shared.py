"""Counters in memory that the workers share, so any of them can report for all.

Each worker writes only its own region, and a replacement carries on from the
counts of the worker that died.
"""

import mmap
import weakref

import numpy as np

from shapeserve.serving.metrics.counts import BLOCK, Counts, Label, label_of
from shapeserve.serving.metrics.meter import GAUGES, MODEL_CELLS, Meter
from shapeserve.tensors.dtypes import Array

_MAX_BLOCKS = 8192  # later meters count under the empty name; untouched pages cost nothing
_VERSIONS_REMEMBERED = 16  # for each model; then a new version takes over an idle one's block
_REGION = np.dtype([("used", "i8"), ("restarts", "i8"), ("blocks", BLOCK, _MAX_BLOCKS)])


class Metrics:
    """Make it before forking; then each worker calls `claim` with its own slot."""

    def __init__(self, workers: int = 1, slots: int = 1) -> None:
        self._workers = workers
        self._regions = np.frombuffer(mmap.mmap(-1, slots * _REGION.itemsize), _REGION)
        self._regions["used"] = 1
        self.claim(0)

    def claim(self, slot: int) -> None:
        self._slot = slot
        self._own: dict[Label, Array] = {label_of(block): block for block in self._blocks(slot)}
        self._meters = {label: Meter(block["cells"]) for label, block in self._own.items()}

    def worker_died(self, slot: int) -> None:
        self._regions["restarts"][slot] += 1
        self._blocks(slot)["cells"][:, GAUGES] = 0

    def meter(self, model: str, version: str = "") -> Meter:
        """Only for ids that exist, or a caller could make up labels. "" is for all the others."""
        if (meter := self._meters.get((model, version))) is None:
            if len(model.encode()) > BLOCK["name"].itemsize:  # cut short, it could be another's
                return self._meters["", ""]
            if (block := self._idle_block(model)) is not None:
                block["inherited"] = block["cells"][:MODEL_CELLS]
                block["cells"][MODEL_CELLS:] = 0
                block["version"] = version.encode()
            elif (used := int(self._regions["used"][self._slot])) < _MAX_BLOCKS:
                block = self._regions["blocks"][self._slot][used]
                block["name"], block["version"] = model.encode(), version.encode()
                self._regions["used"][self._slot] += 1
            else:
                return self._meters["", ""]
            self._own[model, version] = block
            meter = self._meters[model, version] = Meter(block["cells"])
        return meter

    def _idle_block(self, model: str) -> Array | None:
        """A block of the same model keeps that model's sums from ever going down."""
        labels = [label for label in self._own if label[0] == model and label[1]]
        if len(labels) < _VERSIONS_REMEMBERED:
            return None
        for label in labels:
            # A version that is loaded holds its meter, and any other meter ends here.
            if (held := weakref.ref(self._meters.pop(label))()) is None:
                return self._own.pop(label)
            self._meters[label] = held
        return None

    def counts(self) -> Counts:
        """A view, whose cells go on counting."""
        blocks = [self._blocks(slot) for slot in range(len(self._regions))]
        return Counts(blocks, self._workers, int(self._regions["restarts"].sum()))

    def _blocks(self, slot: int) -> Array:
        blocks: Array = self._regions["blocks"][slot][: self._regions["used"][slot]]
        return blocks
