"""Many clients at once."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from os import kill

import httpx
import numpy as np

from tests.support.server import eventually, process_state


def together(work, items):
    items = list(items)
    with ThreadPoolExecutor(min(len(items), 32)) as pool:
        return list(pool.map(work, items))


def on_every_worker(server, method, path, **options):
    """Replies from new connections until each worker has given one; request ids tell them apart."""
    replies, workers = {}, server.metric("workers")

    def all_answered():
        for reply in together(
            lambda _: server.request(method, path, headers={"connection": "close"}, **options),
            range(4),
        ):
            replies.setdefault(reply.headers["x-request-id"].partition("-")[0], reply)
        if len(replies) < workers:
            # A worker with more idle connections gets no new ones, so fill the others up.
            held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        return len(replies) >= workers

    with ExitStack() as held:
        eventually(all_answered, 60)
    return list(replies.values())


@contextmanager
def traffic(send, clients=4):
    """Keeps calling `send`, and collects the replies and the connection errors."""
    results, done = [], threading.Event()

    def client():
        while not done.is_set() and len(results) < 1_000_000:
            try:
                results.append(send())
            except httpx.TransportError as error:
                results.append(error)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            done.set()
        for task in running:
            task.result()


def at_once(server, model, requests):
    """Sends while the worker is paused, so all arrive in one turn. Also counts the runs."""
    before = server.metric("batch_size_count", model=model)
    [worker] = server.children
    with ExitStack() as stack:
        connections = [HTTPConnection("127.0.0.1", server.port, timeout=30) for _ in requests]
        for connection in connections:
            stack.callback(connection.close)
            connection.request("GET", "/health/live")
            connection.getresponse().read()
        kill(worker, signal.SIGSTOP)
        try:
            eventually(lambda: process_state(worker) == "T")
            for connection, feeds in zip(connections, requests, strict=True):
                inputs = {name: np.asarray(value).tolist() for name, value in feeds.items()}
                connection.request(
                    "POST", f"/models/{model}/predict", json.dumps({"inputs": inputs})
                )
        finally:
            kill(worker, signal.SIGCONT)
        replies = [json.load(connection.getresponse()) for connection in connections]
    return replies, server.metric("batch_size_count", model=model) - before
