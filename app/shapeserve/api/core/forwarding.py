"""Have the worker that holds a sequence answer a step that arrived at another.

The holder commits the state only when told that the reply goes out, so that a step whose deadline
passes on the way changes nothing.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from shapeserve.api.auth import Peer
from shapeserve.api.core.replies import LongBody, Reply
from shapeserve.api.core.request_context import Admission, ClientGone, RequestContext, Target
from shapeserve.api.core.task_request import TaskRequest
from shapeserve.errors import NotFound, ShapeserveError
from shapeserve.serving.peers.links import Link, Links
from shapeserve.wire import Body

Handle = Callable[[RequestContext, Any], Coroutine[Any, Any, Reply]]


class _Question(NamedTuple):
    route: object
    target: Target
    headers: dict[bytes, bytes]
    peer: Peer
    body: bytes


class _Answer(NamedTuple):
    version: str
    outcome: Reply | ShapeserveError


async def forward(
    links: Links, slot: int, request: RequestContext, route: object, body: Body
) -> Reply:
    """`body` has been expanded already."""
    headers = request.headers | {b"x-request-id": request.id, b"x-routing-key": request.routing_key}
    headers.pop(b"content-encoding", None)
    link = await asyncio.create_task(links.take(slot))  # the fast path calls this outside any task
    try:
        link.send(_Question(route, request.target, headers, request.peer, bytes(body)))
        answer: _Answer = await link.receive()
        link.send(None)
    except BaseException as error:
        link.close()
        if isinstance(error, ConnectionError):
            raise NotFound("the sequence was lost with its worker", hint="start again") from None
        raise
    links.put_back(slot, link)
    request.version, outcome = answer
    if isinstance(outcome, ShapeserveError):
        raise outcome
    headers_out = (*outcome.headers, (b"x-model-version", request.version.encode()))
    return outcome._replace(headers=headers_out).in_pieces_if_long()


async def answer_forwarded(admission: Admission, handle: Handle, link: Link) -> None:
    """The worker that was called counts and logs each request, so this one does not."""
    while True:
        question: _Question = await link.receive()
        request = _ForwardedRequest(admission, question, link)
        try:
            await request.bounded(handle(request, question.route))
        except (ClientGone, ConnectionError):
            return
        except Exception as error:
            await request.send(request.fail(error))
        finally:
            request.release()


class _ForwardedRequest(TaskRequest):
    is_forwarded = True

    def __init__(self, admission: Admission, question: _Question, link: Link) -> None:
        super().__init__(admission, question.target, question.headers, question.peer)
        self._body, self._link = question.body, link
        self._receipt: asyncio.Task[bool] | None = None

    async def confirm(self, reply: Reply) -> None:
        self._watcher.expect(None, lambda seconds: ClientGone())  # the other worker now decides
        if isinstance(reply.body, LongBody):
            reply = reply._replace(body=await asyncio.to_thread(b"".join, reply.body.pieces))
        await self.send(reply)

    async def send(self, outcome: Reply | ShapeserveError) -> None:
        self._link.send(_Answer(self.version, outcome))
        if await self._client_left():
            raise ConnectionError

    async def _next_chunk(self) -> tuple[bytes, bool]:
        return self._body, False

    async def _client_left(self) -> bool:
        """The only message that may follow a question is the receipt for its answer."""
        self._receipt = self._receipt or asyncio.create_task(self._has_closed())
        return await asyncio.shield(self._receipt)

    async def _has_closed(self) -> bool:
        try:
            await self._link.receive()
        except ConnectionError:
            return True
        return False
