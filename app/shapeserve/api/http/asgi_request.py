"""A request that arrived through ASGI."""

import asyncio

from starlette.types import Message, Receive, Scope, Send

from shapeserve.api.auth import Peer
from shapeserve.api.core.cpu_budget import CpuBudget
from shapeserve.api.core.long_replies import write_pieces
from shapeserve.api.core.replies import Events, Headers, LongBody, Reply
from shapeserve.api.core.request_context import Admission, ClientGone, Target
from shapeserve.api.core.task_request import TaskRequest


class AsgiRequest(TaskRequest):
    cors: Headers = ()

    def __init__(self, admission: Admission, scope: Scope, receive: Receive) -> None:
        headers = dict(scope["headers"])
        (address, _), (server, _) = scope.get("client") or ("", 0), scope.get("server") or ("", 0)
        peer = Peer(address, server, scope.get("scheme", "http"), scope.get("http_version", "1.1"))
        target = Target(scope["method"], scope["path"], scope["query_string"])
        super().__init__(admission, target, headers, peer)
        self.root_path: str = scope.get("root_path", "")
        self.receive = receive

    async def send(self, send: Send, reply: Reply, budget: CpuBudget) -> None:
        if not isinstance(body := reply.body, bytes):
            await self._send_long(send, reply, body, budget)
        else:
            await self._start(send, reply, len(body))
            await send({"type": "http.response.body", "body": body})

    async def _start(self, send: Send, reply: Reply, size: int | None) -> None:
        headers = reply.headers + (() if size is None else ((b"content-length", b"%d" % size),))
        start = {"type": "http.response.start", "status": reply.status, "headers": headers}
        await self.send_tagged(send, start)

    async def _send_long(
        self, send: Send, reply: Reply, body: LongBody | Events, budget: CpuBudget
    ) -> None:
        async def write(piece: bytes) -> None:
            if has_left.done():
                raise ClientGone
            await send({"type": "http.response.body", "body": piece, "more_body": True})

        if body.size is None and self.peer.http_version == "1.0":  # which has no chunks
            body = await _gathered(body)
        await self._start(send, reply, body.size)
        has_left = asyncio.create_task(self._client_left())
        if isinstance(events := body, Events):
            has_left.add_done_callback(lambda _: events.stop())
        try:
            await write_pieces(body, budget, write)
            await send({"type": "http.response.body"})
        except Exception as error:
            self.fail(error)  # the server closes the connection of a reply that is unfinished
        finally:
            has_left.cancel()

    async def send_tagged(self, send: Send, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id), *self.cors]
            message["headers"] += self.version_header
        await send(message)

    async def _next_chunk(self) -> tuple[bytes, bool]:
        if (message := await self.receive())["type"] == "http.disconnect":
            raise ClientGone
        return message.get("body", b""), message.get("more_body", False)

    async def _client_left(self) -> bool:
        return bool((await self.receive())["type"] == "http.disconnect")


async def _gathered(body: LongBody | Events) -> LongBody:
    if isinstance(body, Events):
        return LongBody.of(*[event async for event in body])
    return LongBody.of(*await asyncio.to_thread(list[bytes], body.pieces))
