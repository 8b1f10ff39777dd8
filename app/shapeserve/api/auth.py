"""Check a caller's key: the API key for inference and metadata, the admin key for changes."""

import hmac
import logging
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic import SecretStr

from shapeserve.errors import Forbidden, Unauthorized
from shapeserve.serving.config.settings import Settings, is_loopback
from shapeserve.serving.state.store import KEY_FILE, Store

log = logging.getLogger(__name__)

_SEND_KEY = "send it as 'Authorization: Bearer KEY'"
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")


class Peer(NamedTuple):
    """The connection that a request came on."""

    address: str  # the client's
    server_name: str = ""  # our own end
    scheme: str = "http"
    http_version: str = "1.1"


class Auth:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._api_key = _secret(settings.api_key)
        self._admin_key = _secret(settings.admin_key)
        self._where = "the server's --admin-key or SHAPESERVE_ADMIN_KEY"
        if self._admin_key is None and (self._api_key or not is_loopback(settings.host)):
            key, path = store.admin_key()
            self._admin_key = key.encode()
            self._where = f"in the file {KEY_FILE} in the server's state folder (see its log)"
            log.info("no --admin-key was given; admin routes take the key in %s", path)

    def require_user(self, headers: dict[bytes, bytes]) -> None:
        if self._api_key is None:
            return
        given = _bearer(headers)
        if not (_matches(given, self._api_key) or _matches(given, self._admin_key)):
            raise Unauthorized(
                "the API key is wrong" if given else "this route needs the API key",
                hint=f"it is the server's --api-key or SHAPESERVE_API_KEY; {_SEND_KEY}",
            )

    def require_admin(self, headers: dict[bytes, bytes], peer: Peer) -> None:
        if self._admin_key is None:
            if reason := _why_not_local(headers, peer):
                raise Forbidden(
                    f"with no admin key set, this route is for local callers only, and {reason}",
                    hint=f"start the server with --admin-key KEY and {_SEND_KEY}",
                )
            return
        given = _bearer(headers)
        if _matches(given, self._admin_key):
            return
        hint = f"it is {self._where}; {_SEND_KEY}"
        if _matches(given, self._api_key):
            raise Forbidden("this route needs the admin key, not the API key", hint=hint)
        raise Unauthorized(
            "the admin key is wrong" if given else "this route needs the admin key", hint=hint
        )


def _secret(key: SecretStr | None) -> bytes | None:
    return key.get_secret_value().encode() if key is not None else None


def _bearer(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _matches(given: bytes, key: bytes | None) -> bool:
    return key is not None and hmac.compare_digest(given, key)


def _why_not_local(headers: dict[bytes, bytes], peer: Peer) -> str | None:
    """Web pages reach a loopback port too, on behalf of others."""
    if reason := why_not_direct(headers, peer):
        return reason
    host, origin = (headers.get(name, b"").decode("latin-1") for name in (b"host", b"origin"))
    if origin and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
        return "this request has a foreign Origin"
    return None


def why_not_direct(headers: dict[bytes, bytes], peer: Peer) -> str | None:
    """None if the caller is on this machine, and called this server itself."""
    if any(name.startswith(_PROXY_HEADERS) for name in headers):
        return "this request came through a proxy"
    with suppress(ValueError):  # a Unix socket or an in-process client has no address
        if not is_loopback(str(ip_address(peer.address))):
            return "this request came from another machine"
    host = headers.get(b"host", b"").decode("latin-1")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if host and not (is_loopback(name) or name == peer.server_name != ""):
        return "this request names a foreign Host"
    return None
