"""Callers on bare sockets. A client library would take the cores that are being measured."""

import math
import random
import re
import select
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from itertools import cycle
from time import perf_counter, sleep

_LENGTH = re.compile(rb"content-length: (\d+)\r\n")

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _FIRST_WINDOW, _LARGEST_FRAME = 4, 65_535, 16_384
_GRPC_STATUS = re.compile(rb"grpc-status[\x01\x02](\d\d?)")
_AS_HTTP = {b"0": 200, b"14": 503, b"4": None}


class Call:
    status: int | None = None  # stays so if the caller gives up
    ended = math.inf
    place: object = None  # where its reply is awaited

    def __init__(self, started: float) -> None:
        self.started = started

    @property
    def seconds(self) -> float:
        return self.ended - self.started


class Callers(ABC):
    def __init__(self, port: int) -> None:
        self._address, self._epoll = ("127.0.0.1", port), select.epoll()
        self._sockets: dict[int, socket.socket] = {}

    def close(self) -> None:
        for each in self._epoll, *self._sockets.values():
            each.close()

    def arriving(self, times: list[float], patience: float) -> list[Call]:
        """One at each of these times, whatever becomes of the others. If we are late, it counts."""
        start = perf_counter()
        calls = [Call(start + at) for at in times]
        coming, waiting = deque(calls), deque()
        while coming or waiting:
            now = perf_counter()
            while coming and coming[0].started <= now:
                waiting.append(coming.popleft())
                self._send(waiting[-1], patience)
            while waiting and (waiting[0].ended < math.inf or waiting[0].started + patience <= now):
                if (call := waiting.popleft()).ended == math.inf:
                    self._give_up(call)
                if call.seconds > patience:
                    call.status = None
            # Replies wait until the next call is due, which saves waking for each.
            sleep(min(max(coming[0].started - perf_counter(), 0), 0.005) if coming else 0.005)
            self._receive(0)
        return calls

    def capacity(self, seconds: float, count: int = 32) -> float:
        """Answers a second, for callers who ask again as soon as they have one."""
        begin = perf_counter() + 0.5
        calls, answered, end = [Call(0) for _ in range(count)], 0, begin + seconds
        for call in calls:
            self._send(call, 60)
        while calls:
            self._receive(1)
            for call in [call for call in calls if call.ended < math.inf]:
                assert call.status == 200, call.status
                answered += begin <= call.ended < end
                calls.remove(call)
                if call.ended < end:
                    calls.append(Call(0))
                    self._send_again(calls[-1], call)
        return answered / seconds

    def _receive(self, seconds: float) -> None:
        for descriptor, _ in self._epoll.poll(seconds):
            if not (data := self._sockets[descriptor].recv(1 << 16)):
                raise ConnectionError("the server closed a connection")
            self._received(descriptor, data)

    def _connect(self) -> int:
        """On loopback this does not wait for the server, unless its port's queue is full."""
        connection = socket.socket()
        connection.connect(self._address)
        self._sockets[descriptor := connection.fileno()] = connection
        self._epoll.register(descriptor, select.EPOLLIN)
        return descriptor

    def _send_again(self, call: Call, last: Call) -> None:
        self._send(call, 60)

    @abstractmethod
    def _send(self, call: Call, patience: float) -> None: ...

    @abstractmethod
    def _received(self, descriptor: int, data: bytes) -> None: ...

    @abstractmethod
    def _give_up(self, call: Call) -> None: ...


class HttpCallers(Callers):
    """As a client with a pool does, they may reuse a connection unless they gave up on it."""

    def __init__(self, port: int, request: bytes, *, reuses: bool) -> None:
        super().__init__(port)
        self._request, self._reuses, self._idle = request, reuses, deque()
        self._awaited: dict[int, tuple[Call, bytearray]] = {}

    def _send(self, call: Call, patience: float) -> None:
        call.place = descriptor = self._idle.popleft() if self._idle else self._connect()
        self._awaited[descriptor] = call, bytearray()
        self._sockets[descriptor].sendall(self._request)

    def _received(self, descriptor: int, data: bytes) -> None:
        call, reply = self._awaited[descriptor]
        reply += data
        end = reply.find(b"\r\n\r\n")
        if end > 0 and len(reply) == end + 4 + int(_LENGTH.search(reply)[1]):
            call.status, call.ended = int(reply[9:12]), perf_counter()
            if self._reuses:
                self._idle.append(descriptor)
            else:
                self._give_up(call)

    def _give_up(self, call: Call) -> None:
        self._sockets.pop(call.place).close()


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.window, self.last_stream = connection, _FIRST_WINDOW, -1
        self.unread, self.calls, self.unsent = bytearray(), {}, deque()


class GrpcCallers(Callers):
    """Unary calls with a deadline, on HTTP/2 connections in turn. The message is one frame."""

    def __init__(self, port: int, method: str, message: bytes, connections: int = 32) -> None:
        super().__init__(port)
        self._data = struct.pack(">BI", 0, len(message)) + message
        assert len(self._data) <= _LARGEST_FRAME
        self._head = _fields(
            {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
            | {"content-type": "application/grpc", "te": "trailers"}
        )
        self._channels = {}
        # No table of headers, so that each status can be read by itself; and no limit on replies.
        settings = _frame(_SETTINGS, 0, 0, struct.pack(">HIHI", 1, 0, 4, 1 << 30))
        for _ in range(connections):
            connection = self._sockets[descriptor := self._connect()]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(_PREFACE + settings + _frame(_WINDOW, 0, 0, b"\x40\0\0\0"))
            self._channels[descriptor] = _Channel(connection)
        self._turns = cycle(self._channels.values())

    def _send(self, call: Call, patience: float, channel: _Channel | None = None) -> None:
        channel = channel or next(self._turns)
        channel.last_stream = stream = channel.last_stream + 2
        channel.calls[stream], call.place = call, (channel, stream)
        head = self._head + _fields({"grpc-timeout": f"{patience * 1000:.0f}m"})
        data = _frame(_DATA, _END_STREAM, stream, self._data)
        channel.unsent.append((stream, _frame(_HEADERS, _END_HEADERS, stream, head) + data))
        self._flush(channel)

    def _send_again(self, call: Call, last: Call) -> None:
        """On the same connection, or the callers would gather at the worker that has most."""
        self._send(call, 60, last.place[0])

    def _flush(self, channel: _Channel) -> None:
        while channel.unsent and channel.window >= len(self._data):
            channel.window -= len(self._data)
            channel.connection.sendall(channel.unsent.popleft()[1])

    def _received(self, descriptor: int, data: bytes) -> None:
        channel = self._channels[descriptor]
        (unread := channel.unread).extend(data)
        while len(unread) >= (end := 9 + int.from_bytes(unread[:3])):
            (kind, flags, stream), payload = struct.unpack_from(">BBI", unread, 3), unread[9:end]
            del unread[:end]
            if kind == _HEADERS and flags & _END_STREAM and stream in channel.calls:
                call = channel.calls.pop(stream)
                call.status, call.ended = _AS_HTTP[_GRPC_STATUS.search(payload)[1]], perf_counter()
            elif kind == _WINDOW and not stream:
                channel.window += int.from_bytes(payload)
                self._flush(channel)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                channel.connection.sendall(_frame(kind, _ACK, 0, payload * (kind == _PING)))

    def _give_up(self, call: Call) -> None:
        channel, stream = call.place
        del channel.calls[stream]
        if channel.unsent and channel.unsent[0][0] == stream:
            channel.unsent.popleft()
        else:
            channel.connection.sendall(_frame(_RESET, 0, stream, b"\0\0\0\x08"))


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _fields(fields: dict[str, str]) -> bytes:
    return "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()


def random_times(rate: float, seconds: float) -> list[float]:
    rng, times = random.Random(0), [0.0]
    while (at := times[-1] + rng.expovariate(rate)) < seconds:
        times.append(at)
    return times
