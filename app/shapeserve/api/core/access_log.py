"""Record a finished request: its metrics, a log line and a trace span."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.core.tracing import Tracing
from shapeserve.errors import Overloaded
from shapeserve.serving.config.settings import Settings
from shapeserve.serving.metrics.shared import Metrics

log = logging.getLogger("shapeserve.requests")

_READS = ("GET", "HEAD", "OPTIONS")
_FAILURES_A_SECOND, _REFUSALS_A_SECOND = 20, 4  # logging every one would deepen an overload


class AccessLog:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._log_all = settings.access_log
        self._tracing = Tracing() if settings.otel else None
        self._only_counts = not (settings.access_log or settings.otel)
        self._second = self._logged = 0
        self.refused_at = -math.inf  # by `monotonic`

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._tracing is None:
            yield
        else:
            with self._tracing.exporting():
                yield

    def record(self, request: RequestContext) -> None:
        seconds = time.perf_counter() - request.started
        if request.is_inference:
            meter = self._metrics.meter(request.model, request.version)
            meter.answered(request.outcome, seconds)
            if request.outcome == "ok" and self._only_counts:
                return
        if is_refusal := request.outcome == Overloaded.code:
            self.refused_at = time.monotonic()
        is_change = not request.is_inference and request.target.method not in _READS
        most = _REFUSALS_A_SECOND if is_refusal else _FAILURES_A_SECOND
        if self._log_all or (is_change if request.outcome == "ok" else self._may_log_failure(most)):
            self._log(request, seconds)
        if self._tracing is not None:
            self._tracing.record(request, seconds)

    def _may_log_failure(self, most: int) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, 0
        self._logged += (may_log := self._logged < most)
        return may_log

    def _log(self, request: RequestContext, seconds: float) -> None:
        # The code and not the message, which may quote a tensor's value.
        fields = {
            "request_id": request.id.decode(),
            "method": request.target.method,
            "path": request.target.path[:200],
            "status": request.status,
            "outcome": request.outcome,
            "ms": round(seconds * 1000, 2),
        }
        if request.model:
            fields["model"] = request.model
        log.info("request", extra={"fields": fields})
