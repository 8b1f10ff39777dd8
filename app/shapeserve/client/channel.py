"""Send HTTP requests, with authentication, timeouts and retries."""

import random
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar
from urllib.parse import quote as escape

import httpx

from shapeserve.client.failures import from_reply, from_transport
from shapeserve.errors import InvalidRequest, InvalidSettings, InvalidState, quote

T = TypeVar("T")

_CONNECT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS = 0.2
_MAX_PAUSE_SECONDS = 60.0
_PIECE_BYTES = 1 << 20
_BUSY = (429, 502, 503)
# Timeouts are not retried: repeating a slow call only adds to the server's load.
_BROKEN = (httpx.NetworkError, httpx.RemoteProtocolError)
# Over its keep-alive limit, httpx can close a connection that another thread has just taken.
_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100)


class Channel:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        admin_key: str | None,
        timeout: float | None,
        retries: int,
        options: dict[str, Any],
    ) -> None:
        if retries < 0 or (timeout is not None and timeout <= 0):
            raise InvalidSettings("timeout must be above 0, and retries at least 0")
        self._as_user, self._as_admin = _bearer(api_key or admin_key), _bearer(admin_key or api_key)
        self._timeout, self._retries = timeout, retries
        self._options = options = {"limits": _LIMITS, **options}
        self._http = httpx.Client(base_url=_base_url(url), **options)

    def close(self) -> None:
        self._http.close()

    def send(
        self,
        method: str,
        path: str,
        *,
        safe: bool = False,
        admin: bool = False,
        timeout: float | None = None,
        headers: dict[str, str] | None = None,
        stream: bool = False,
        **request: Any,
    ) -> httpx.Response:
        """Return a successful reply, or raise. Only `safe` (read-only) calls are retried.

        With `stream`, the caller reads the reply and closes it.
        """
        self._require_open()
        seconds = self._timeout if timeout is None else timeout
        request["timeout"] = httpx.Timeout(seconds, connect=min(_CONNECT_SECONDS, seconds or 1e9))
        request["headers"] = (self._as_admin if admin else self._as_user) | (headers or {})
        if isinstance(body := request.get("content"), bytes) and len(body) > _PIECE_BYTES:
            request["content"] = _pieces(body)
            request["headers"]["content-length"] = str(len(body))
        pauses = _Pauses(self._retries if safe else 0, seconds)
        while True:
            try:
                reply = self._http.send(
                    self._http.build_request(method, path, **request), stream=stream
                )
                if not reply.is_success:
                    reply.read()
            except httpx.RequestError as error:
                if isinstance(error, _BROKEN) and pauses.take(None):
                    continue
                raise from_transport(error, safe=safe or method == "GET") from error
            if reply.is_success:
                return reply
            if not (reply.status_code in _BUSY and pauses.take(_retry_after(reply))):
                raise from_reply(reply)

    def websocket(
        self, path: str, query: dict[str, Any], timeout: float | None
    ) -> tuple[httpx.URL, dict[str, Any], float | None]:
        """Its URL, the options that make it connect as this channel does, and its timeout."""
        self._require_open()
        url, given = self._http.build_request("GET", path, params=query).url, self._options
        seconds, trusts = self._timeout if timeout is None else timeout, self._http.trust_env
        key = {name: value.decode("latin-1") for name, value in self._as_user.items()}
        options: dict[str, Any] = {
            "additional_headers": {**httpx.Headers(given.get("headers")), **key},
            "open_timeout": seconds,  # a model may have to load first
            "proxy": str(given["proxy"]) if given.get("proxy") else trusts or None,
        }
        if url.scheme == "https":
            verify = given.get("verify", True)
            options["ssl"] = httpx.create_ssl_context(verify, given.get("cert"), trusts)
        return url.copy_with(scheme=url.scheme.replace("http", "ws")), options, seconds

    def _require_open(self) -> None:
        if self._http.is_closed:
            raise InvalidState("the client is closed")


class _Pauses:
    """Exponential backoff between the attempts of one call."""

    def __init__(self, count: int, seconds: float | None) -> None:
        self._left, self._backoff = count, _FIRST_PAUSE_SECONDS
        self._end = time.monotonic() + (seconds or float("inf"))

    def take(self, asked: float | None) -> bool:
        """Sleep and return True, unless no retries are left or the wait would be too long."""
        # The jitter keeps clients that were refused together from coming back together.
        seconds = max(asked or 0, self._backoff) + random.uniform(0, self._backoff)
        if not self._left or seconds > min(self._end - time.monotonic(), _MAX_PAUSE_SECONDS):
            return False
        self._left, self._backoff = self._left - 1, min(self._backoff * 2, 5)
        time.sleep(seconds)
        return True


def read(reply: httpx.Response, decode: Callable[[httpx.Response], T]) -> T:
    """Decode a 2xx reply. Raise our own error if it is not Shapeserve's, such as a proxy's page."""
    try:
        return decode(reply)
    except (ValueError, LookupError, TypeError) as error:
        raise from_reply(reply) from error


def path_of(*parts: str | int) -> str:
    """Join ids and versions into a URL path. Slashes are refused, as the server decodes %2F."""
    for part in map(str, parts):
        if part in ("", ".", "..") or "/" in part or not part.isprintable():
            raise InvalidRequest(f"{quote(part)} cannot name a model, a version or a job")
    return "".join(f"/{escape(str(part), safe='')}" for part in parts)


def _pieces(body: bytes) -> list[memoryview]:
    """Split a large body. httpx copies the unsent rest after each write, which is quadratic."""
    return [memoryview(body)[at : at + _PIECE_BYTES] for at in range(0, len(body), _PIECE_BYTES)]


def _retry_after(reply: httpx.Response) -> float | None:
    value = reply.headers.get("retry-after", "")
    try:
        date = parsedate_tz(value)
        return mktime_tz(date) - time.time() if date else float(int(value))
    except (ValueError, OverflowError):
        return None


def _base_url(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise InvalidSettings(f"the server's URL cannot be read: {error}") from error
    if base.scheme not in ("http", "https") or not base.host or base.query:
        raise InvalidSettings(
            "the server's URL must be like 'http://HOST:PORT' or 'https://HOST/PATH'"
        )
    return base


def _bearer(key: str | None) -> dict[str, Any]:
    if not key:
        return {}
    # Keys read from files end in a newline. Check here, as httpx's error would print the key.
    if not key.strip() or not key.strip().isprintable():
        raise InvalidSettings("a key cannot be blank, or hold control characters")
    return {"authorization": f"Bearer {key.strip()}".encode()}
