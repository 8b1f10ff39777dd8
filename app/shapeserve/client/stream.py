"""`Stream`: one sequence of a model, over its WebSocket."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

import httpx
import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from shapeserve.client import bodies
from shapeserve.client.failures import TimedOut, Unreachable, from_message, from_reply
from shapeserve.errors import InvalidRequest, InvalidState, TooLarge
from shapeserve.wire.numpy_files import is_plain, write_npz

_TOO_BIG = 1009


class Stream:
    """The server keeps the model's state until `close`. A step that is refused changes nothing."""

    def __init__(self, url: httpx.URL, options: dict[str, Any], timeout: float | None) -> None:
        self._timeout, self._lock, self._is_closed = timeout, threading.Lock(), False
        self._server = f"{url.scheme}://{url.netloc.decode()}"  # without any password
        self._exits = ExitStack()
        try:
            # No pings: the answer to one would wait behind a slow step.
            self._socket = self._exits.enter_context(
                connect(str(url), compression=None, max_size=None, ping_interval=None, **options)
            )
        except InvalidStatus as error:
            refusal = error.response
            reply = httpx.Response(refusal.status_code, content=bytes(refusal.body or b""))
            raise from_reply(reply) from None
        except (OSError, WebSocketException) as error:
            raise Unreachable(f"cannot open a stream to {self._server}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._exits.close()

    def predict(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """One step: arrays by input name in, arrays by output name out."""
        if not isinstance(feeds, Mapping):
            raise InvalidRequest(f"feeds are a dict of inputs by name; got {type(feeds).__name__}")
        given = {
            name: np.asarray(v) if isinstance(v, np.generic) else v for name, v in feeds.items()
        }
        if given and all(map(is_plain, given.values())):
            answer = self._exchange(write_npz(given))
        else:
            inputs = [bodies.named_tensor(name, v) for name, v in given.items() if v is not None]
            answer = self._exchange(
                bodies.json_request({"inputs": inputs or {}})["content"].decode()
            )
        if isinstance(answer, bytes):
            return bodies.npz_arrays(httpx.Response(200, content=answer))
        if answer.startswith('{"error"'):
            raise from_message(answer)
        return bodies.json_outputs(httpx.Response(200, text=answer))

    def _exchange(self, message: str | bytes) -> str | bytes:
        with self._lock:
            if self._is_closed:
                raise InvalidState("the stream is closed, and its state is gone")
            try:
                with suppress(ConnectionClosed):  # its last message may say why
                    self._socket.send(message)
                answer: str | bytes = self._socket.recv(self._timeout)
                return answer
            except BaseException as error:
                self.close()  # or a late answer would be taken for the next step's
                if isinstance(error, TimeoutError):
                    raise TimedOut(
                        f"{self._server} did not answer within the client's timeout"
                    ) from None
                if isinstance(error, ConnectionClosed):
                    is_too_big = error.rcvd is not None and error.rcvd.code == _TOO_BIG
                    raise (TooLarge if is_too_big else Unreachable)(
                        f"the stream to {self._server} has closed, and its state is gone: {error}"
                    ) from None
                raise
