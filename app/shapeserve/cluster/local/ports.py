"""The ports that the supervisor holds for its workers."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from shapeserve.errors import InvalidSettings, install_hint
from shapeserve.serving.config.settings import Settings

BACKLOG = 4096


def listen(settings: Settings) -> socket.socket:
    with _explained(settings.host, settings.port, "--port"):
        return _listen(settings.host, settings.port)


class GrpcPort:
    """gRPC cannot take over a socket, so each worker listens on this port by `SO_REUSEPORT`."""

    def __init__(self, settings: Settings, port: int) -> None:
        if find_spec("grpc") is None:
            raise InvalidSettings("--grpc-port needs the grpc extra", hint=install_hint("grpc"))
        with _explained(settings.host, port, "--grpc-port"):
            # Without that option first, or we would share the port with another gRPC server.
            with _listen(settings.host, port) as alone:
                address = alone.getsockname()
            # Bound and not listening, it keeps the port ours and is given no connections.
            self._holder = socket.socket(alone.family)
            self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._holder.bind(address)
        self.number: int = address[1]
        self.address = host_and_port(*address[:2])
        self.key_and_chain: tuple[bytes, bytes] | None = None
        if chain := settings.tls_cert:
            self.key_and_chain = (settings.tls_key or chain).read_bytes(), chain.read_bytes()


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
    )


@contextmanager
def _explained(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidSettings(
            f"cannot listen on {host}:{port}: {str(error.strerror).partition(' (')[0]}",
            hint=f"choose another --host or {flag}",
        ) from error
