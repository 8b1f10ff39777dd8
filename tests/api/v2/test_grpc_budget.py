"""A gRPC message counts in the byte budget while it arrives."""

import socket
import struct
from contextlib import ExitStack, closing

import numpy as np
import pytest

from shapeserve.api.v2.grpc.schema import SERVICE
from tests.support.graphs import identity
from tests.support.rpc import Client, infer_request
from tests.support.server import Server, eventually, folder_of
from tests.support.wire import connect, post

MIB = 1 << 20
DATA, HEADERS, SETTINGS, WINDOW_UPDATE = 0, 1, 4, 8
PIECE = bytes(16 << 10)


class Sender:
    """HTTP/2 by hand, since no client stops in the middle of a message."""

    def __init__(self, server, path):
        port = int(server.grpc_address.partition(":")[2])
        self.connection = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.stream, self.windows = self.connection.makefile("rb"), [65_535, 0]
        self.trailers = b""
        self.connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.write(SETTINGS, 0, 0)
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        text = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
        self.write(HEADERS, 4, 1, text.encode())

    def write(self, kind, flags, stream, payload=b""):
        head = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        self.connection.sendall(head + payload)

    def read(self):
        size = int.from_bytes(self.stream.read(3))
        (kind, flags, stream), payload = (
            struct.unpack(">BBI", self.stream.read(6)),
            self.stream.read(size),
        )
        if kind == SETTINGS and not flags:
            self.windows[1] += dict(struct.iter_unpack(">HI", payload)).get(4, 0)
            self.write(SETTINGS, 1, 0)
        elif kind == WINDOW_UPDATE:
            self.windows[stream] += int.from_bytes(payload)
        elif kind == HEADERS and flags & 1:
            self.trailers = payload

    def send_most_of(self, size):
        for piece in [struct.pack(">BI", 0, size + 1), *[PIECE] * (size // len(PIECE))]:
            while min(self.windows) < len(piece):
                if self.trailers:
                    return
                self.read()
            self.windows = [window - len(piece) for window in self.windows]
            self.write(DATA, 0, 1, piece)

    def close(self):
        self.stream.close()
        self.connection.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("budget"), m=identity("uint8", "[]"))
    with Server(folder, "--grpc-port=0", "--max-queue-bytes", 10 * MIB) as server:
        yield server
        assert "Traceback" not in server.log


def status_before_body(server):
    with connect(server) as wire:
        wire.send(post(bytes(3 * MIB), "Expect: 100-continue").rstrip(b"\0"))
        return int(wire.readline().split()[1])


@pytest.mark.parametrize(
    "path",
    [f"/{SERVICE}/ModelInfer", f"/{SERVICE}/ModelStreamInfer", "/grpc.health.v1.Health/Check"],
)
def test_unfinished_messages_share_the_budget(server, path):
    with ExitStack() as senders:
        first, second = (senders.enter_context(closing(Sender(server, path))) for _ in range(2))
        first.send_most_of(9 * MIB)
        eventually(lambda: status_before_body(server) == 503)

        second.send_most_of(4 * MIB)
        while not second.trailers:
            second.read()
        assert b"--max-queue-bytes" in second.trailers

    eventually(lambda: status_before_body(server) == 100)


def test_messages_that_have_been_answered_do_not_count(server):
    request = infer_request("m", x=np.zeros(3 * MIB, np.uint8))

    def slowly():
        for number in range(8):
            yield request
            eventually(lambda number=number: len(answers) > number)
            assert client.infer("m", x=np.zeros(3 * MIB, np.uint8)).size

    with Client(server) as client:
        answers = []
        for answer in client.stream(slowly()):
            answers.append(answer.error_message)

    assert answers == [""] * 8
