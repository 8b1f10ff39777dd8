"""Own the port, keep the workers alive, and drain them on a signal. Runs no model itself."""

import logging
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from shapeserve.api.services import Services
from shapeserve.cluster.local.acceptor import Acceptor, ConnectionCounts
from shapeserve.cluster.local.monitor import Monitor
from shapeserve.cluster.local.ports import GrpcPort, host_and_port, listen
from shapeserve.cluster.local.processes import STOP_SIGNALS, fork
from shapeserve.cluster.local.startup import Started
from shapeserve.cluster.local.worker import configure, run_worker
from shapeserve.serving.lifecycle.manager import ModelManager

log = logging.getLogger(__name__)

_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.25, 1.0
_MAX_BACKOFF_SECONDS = 30.0
_MAX_OPEN_FILES = 65536


class Supervisor:
    def __init__(
        self, started: Started, on_settled: Callable[[ModelManager, str, str | None], None]
    ) -> None:
        """Everything that can be refused is refused here, before any worker starts."""
        settings, source, store, self._trial_loader = started
        self._settings, workers = settings, settings.workers or 1
        self._services = Services(settings, store, source, workers, self._trial_loader.ask)
        self._services.links.open()
        self._config = configure(self._services)
        self._listener = listen(settings)
        self._trial_loader.after_fork = self._listener.close
        self._port = self._listener.getsockname()[1]
        grpc_port = settings.grpc_port
        self._grpc = None if grpc_port is None else GrpcPort(settings, grpc_port)
        slots = self._services.group.slots
        self._connections = ConnectionCounts(slots)
        self._monitors = [Monitor(self._services, slot) for slot in range(slots)]
        self._spare = workers  # a slot that is empty, or whose worker has a replacement already
        self._alarm, self._alarm_inlet = socket.socketpair()  # rung by a worker that must leave
        self._on_settled = on_settled
        self._workers: dict[int, BaseProcess] = {}
        self._start_at = dict.fromkeys(range(workers), 0.0)
        self._backoff = dict.fromkeys(range(slots), 0.0)
        self._stop_at: float | None = None

    @property
    def url(self) -> str:
        return f"{'https' if self._settings.tls_cert else 'http'}://{self._address(self._port)}"

    def _address(self, port: int) -> str:
        host = self._settings.host
        return host_and_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)

    def run(self) -> None:
        if self._grpc is not None:
            log.info("gRPC is on port %d", self._grpc.number)
        log.info(
            "listening on %s port %d (workers: %d, engine threads each: %d)",
            self._settings.host,
            self._port,
            self._settings.workers,
            self._settings.threads,
        )
        _allow_many_connections()
        signals, wakeup = socket.socketpair()
        with signals, wakeup, self._listener, self._alarm, self._alarm_inlet:
            wakeup.setblocking(False)
            signal.set_wakeup_fd(wakeup.fileno())
            for number in STOP_SIGNALS:
                signal.signal(number, lambda number, frame: None)
            try:
                while self._stop_at is None or (self._workers and time.monotonic() < self._stop_at):
                    self._step(signals)
            finally:
                signal.set_wakeup_fd(-1)
                for worker in self._workers.values():
                    worker.kill()
                    worker.join()

    def _step(self, signals: socket.socket) -> None:
        for slot, when in list(self._start_at.items()):
            if when <= time.monotonic():
                del self._start_at[slot]
                self._monitors[slot].restart()
                self._workers[slot] = fork(partial(self._work, slot))
        sentinels = [worker.sentinel for worker in self._workers.values()]
        waitables: list[Any] = [signals, self._alarm, *sentinels, *self._trial_loader.waitables()]
        is_idle = self._stop_at is None and not self._start_at
        ready = wait(waitables, _IDLE_TICK_SECONDS if is_idle else _TICK_SECONDS)
        if signals in ready:
            self._drain(is_interrupt=signal.SIGINT in signals.recv(64))
        if self._alarm in ready:
            self._alarm.recv(64)
        for slot, worker in list(self._workers.items()):
            if worker.sentinel in ready:
                self._reap(slot)
            else:
                self._monitors[slot].kill_if_hung(worker)
        self._replace_early()
        self._trial_loader.step(ready)

    def _replace_early(self) -> None:
        """A worker that must leave takes no new connections, and may take long over its last."""
        leaving = next((slot for slot in self._workers if self._monitors[slot].is_leaving), None)
        if leaving is None or self._spare in self._workers or self._stop_at is not None:
            return
        group = self._services.group
        group.make_spare(leaving)
        if group.leader == leaving:
            group.leader = self._spare
        self._start_at[self._spare], self._spare = 0.0, leaving

    def _work(self, slot: int) -> None:
        group = self._services.group
        group.slot = slot
        self._services.metrics.claim(slot)
        self._monitors[slot].join()
        self._services.watchdog.on_fault = partial(self._alarm_inlet.send, b"!")
        on_settled = self._announce if group.is_leader and not group.is_replacement else None
        access_log = self._services.access_log
        acceptor = Acceptor(self._listener, self._connections, slot, lambda: access_log.refused_at)
        run_worker(self._config, acceptor, self._grpc, self._services, on_settled)

    def _announce(self, manager: ModelManager) -> None:
        grpc_address = self._address(self._grpc.number) if self._grpc else None
        self._on_settled(manager, self.url, grpc_address)

    def _reap(self, slot: int) -> None:
        worker = self._workers.pop(slot)
        worker.join()
        self._connections.leave(slot)
        self._services.contention.worker_died(worker.pid or 0)
        self._services.residency.worker_died(slot)
        self._services.sequences.directory.worker_died(slot)
        self._services.links.worker_died(slot)
        had_served = self._services.group.worker_died(slot)
        if self._stop_at is None:
            self._services.metrics.worker_died(slot)
            self._monitors[slot].report_end(worker)
        if self._stop_at is None and slot != self._spare:
            # Only a worker that dies before it serves is likely to do so again at once.
            doubled = min(2 * self._backoff[slot] or _TICK_SECONDS, _MAX_BACKOFF_SECONDS)
            self._backoff[slot] = 0 if had_served else doubled
            self._start_at[slot] = time.monotonic() + self._backoff[slot]
        worker.close()

    def _drain(self, *, is_interrupt: bool) -> None:
        if self._stop_at is not None:
            self._stop_at = 0 if is_interrupt else self._stop_at  # a second Ctrl+C
            return
        log.info("stopping once the requests in flight are answered")
        delay = 0 if is_interrupt else self._settings.shutdown_delay_seconds
        self._services.group.begin_stopping(accepts_until := time.monotonic() + delay)
        self._stop_at = accepts_until + self._settings.drain_seconds
        self._start_at.clear()
        self._listener.close()
        for worker in self._workers.values():
            worker.terminate()


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
