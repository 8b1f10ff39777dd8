"""Run each of a request's photos as a request of its own, and join the results.

So a photo gets the answer that it gets alone, in a model of any batch size, and the scheduler
decides what shares a run.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from shapeserve.api.core.request_context import RequestContext
from shapeserve.errors import InvalidRequest, Overloaded
from shapeserve.serving.servable import Cancel, Deliver, Outcome, RequestInfo, Servable
from shapeserve.tensors.signature import Signature, Tensors

_AT_ONCE = 16  # enough to fill a batch, and few enough to leave the queue to others


class OneByOne:
    """A `Servable` for one request. Its input is a list of tensors that each have one row."""

    def __init__(self, model: Servable, input: str, request: RequestContext) -> None:
        self._model, self._input, self._request = model, input, request
        self.id, self.version, self.settings = model.id, model.version, model.settings
        self.labels, self.hooks, self.check_room = model.labels, model.hooks, model.check_room
        self.is_stateful = False  # its photos run side by side, so they cannot be steps
        listed = replace(model.signature.inputs[input], kind="sequence")
        self.signature = Signature([listed], model.signature.outputs.values())
        self._running: dict[int, Cancel] = {}
        self._joined: Tensors = {}
        self._started = 0

    def submit(
        self,
        request: RequestInfo,
        feeds: Tensors,
        outputs: tuple[str, ...],
        deliver: Deliver,
        *,
        alone: bool = False,
    ) -> Cancel:
        self._rows, self._outputs, self._deliver = feeds[self._input], outputs, deliver
        self._start_more()
        return self._cancel

    def _start_more(self) -> None:
        while self._started < len(self._rows) and len(self._running) < _AT_ONCE:
            at = self._started
            feeds, take = {self._input: self._rows[at]}, partial(self._take, at)
            try:
                self._running[at] = self._model.submit(self._request, feeds, self._outputs, take)
            except Overloaded:
                if not self._running:
                    raise
                return  # its own rows may have filled the queue
            self._started += 1

    def _take(self, at: int, outcome: Outcome) -> None:
        del self._running[at]
        try:
            if isinstance(outcome, Exception):
                raise outcome
            for name, row in outcome.items():
                self._store(name, at, row)
            self._start_more()
        except Exception as error:
            self._cancel()
            self._end(error)
        else:
            if not self._running:
                self._end(self._joined)

    def _store(self, name: str, at: int, row: object) -> None:
        if not isinstance(row, np.ndarray) or row.shape[:1] != (1,):
            raise _cannot_join(f"output {name!r} has not one row for each photo")
        shape = (len(self._rows), *row.shape[1:])
        if name not in self._joined:
            limits, dtype = self._request.admission.limits, self.signature.outputs[name].dtype
            limits.check_tensor(name, shape, dtype)
            self._request.hold(len(self._rows) * row.nbytes)
            self._joined[name] = np.empty(shape, row.dtype)
        if self._joined[name].shape != shape:
            raise _cannot_join(f"output {name!r} has not the same shape for all these photos")
        self._joined[name][at : at + 1] = row

    def _end(self, outcome: Outcome) -> None:
        self._rows, self._joined = [], {}
        self._deliver(outcome)

    def _cancel(self) -> None:
        while self._running:
            self._running.popitem()[1]()


def _cannot_join(why: str) -> InvalidRequest:
    return InvalidRequest(why, hint="send one photo in each request")
