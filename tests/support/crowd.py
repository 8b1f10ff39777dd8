"""Many clients at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx


def together(work, items):
    items = list(items)
    with ThreadPoolExecutor(min(len(items), 32)) as pool:
        return list(pool.map(work, items))


def on_every_worker(server, method, path, **options):
    """Replies from new connections until each worker has given one; request ids tell them apart."""
    replies, workers = {}, server.metric("workers")
    for _ in range(200):
        for reply in together(
            lambda _: server.request(method, path, headers={"connection": "close"}, **options),
            range(4),
        ):
            replies.setdefault(reply.headers["x-request-id"].partition("-")[0], reply)
        if len(replies) >= workers:
            return list(replies.values())
    raise AssertionError("some worker never answered")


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
