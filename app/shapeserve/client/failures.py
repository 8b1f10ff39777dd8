"""Turn error replies and transport failures into Shapeserve's exceptions."""

from typing import Any

import httpx
import orjson

from shapeserve import errors
from shapeserve.errors import DeadlineExceeded, NotReady, ShapeserveError, quote

_BY_CODE: dict[str, type[ShapeserveError]] = {
    kind.code: kind for kind in (getattr(errors, name) for name in errors.__all__)
}
# For a reply that a proxy wrote, or a code that is newer than this client.
_BY_STATUS: dict[int, type[ShapeserveError]] = {
    400: errors.InvalidRequest,
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    405: errors.MethodNotAllowed,
    408: errors.RequestTimeout,
    409: errors.InvalidState,
    412: errors.PreconditionFailed,
    413: errors.TooLarge,
    429: errors.Overloaded,
    502: NotReady,
    503: NotReady,
    504: DeadlineExceeded,
}


class Unreachable(NotReady, ConnectionError):
    """The connection was refused, or broke."""


class TimedOut(DeadlineExceeded, TimeoutError):
    """The client stopped waiting."""


def from_reply(reply: httpx.Response) -> ShapeserveError:
    """The error that the server raised, or the nearest one for a reply that is not ours."""
    kind = _BY_STATUS.get(reply.status_code, ShapeserveError)
    match _document(reply):
        case {"error": str(message), "code": str(code), **details} if reply.is_error:
            # Set the details afterwards, or the constructor would append the hint a second time.
            error = _BY_CODE.get(code, kind)(message)
            error.details = {str(key): value for key, value in details.items()}
            vars(error).update(code=code)
        case _:
            moved = reply.headers.get("location")
            error = kind(
                f"the reply is not Shapeserve's: {reply.status_code} {reply.reason_phrase}, "
                f"{quote(' '.join(reply.text[:1000].split()))}",
                hint=f"it points to {quote(moved)}" if moved else "check the URL, and any proxy",
            )
    vars(error).update(status=reply.status_code, request_id=reply.headers.get("x-request-id"))
    return error


def from_message(text: str) -> ShapeserveError:
    """The error in a WebSocket's message or a server-sent event, which has no status of its own."""
    kind = _BY_CODE.get(orjson.loads(text).get("code"), ShapeserveError)
    return from_reply(httpx.Response(kind.status, text=text))


def from_transport(error: httpx.RequestError, *, safe: bool) -> ShapeserveError:
    url = error.request.url
    server = f"{url.scheme}://{url.netloc.decode()}"  # without any password
    was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout)
    hint = "the server may have carried out the call" if was_sent and not safe else None
    if isinstance(error, httpx.TimeoutException):
        return TimedOut(f"{server} did not answer within the client's timeout", hint=hint)
    if was_sent:
        return Unreachable(f"the connection to {server} broke: {error}", hint=hint)
    return Unreachable(f"cannot connect to {server}: {error}")


def _document(reply: httpx.Response) -> Any:
    try:
        document = reply.json()
    except ValueError:
        return None
    match document:
        case {"error": {"message": message, "type": _, "param": _, **details}}:  # as OpenAI's
            return {"error": message, **details}
    return document
