"""Turn what a hook returns or yields into a reply."""

import re
from typing import Any

from shapeserve.api.core.replies import JSON, Reply
from shapeserve.api.native.hook_messages import HookReply
from shapeserve.errors import DtypeMismatch, HookFailed
from shapeserve.wire.json_reply import dump_values

# A reply may repeat the caller's text, which a browser must not take for a page.
NO_SNIFFING = (b"x-content-type-options", b"nosniff")

_LINE_END = re.compile(rb"\r\n?|\n")


def as_reply(returned: Any, hook: str) -> Reply:
    """Call it on the hook's thread, where a failure is blamed on the hook."""
    if returned is None:
        raise HookFailed(f"{hook} returned nothing", hook=hook)
    if isinstance(returned, str):
        returned = HookReply(returned, "text/plain; charset=utf-8")
    elif isinstance(returned, bytes | bytearray | memoryview):
        returned = HookReply(bytes(returned), "application/octet-stream")
    elif not isinstance(returned, HookReply):
        returned = HookReply(_json(returned, hook, "returned"), JSON)
    body = returned.body.encode() if isinstance(returned.body, str) else returned.body
    return Reply(body, ((b"content-type", returned.content_type.strip().encode()), NO_SNIFFING))


def as_event(yielded: Any) -> bytes:
    """Text is JSON too, since an event's lines cannot hold every character."""
    data = yielded if isinstance(yielded, bytes) else _json(yielded, "handle", "yielded")
    return b"".join(b"data: %b\n" % line for line in _LINE_END.split(data)) + b"\n"


def _json(value: Any, hook: str, verb: str) -> bytes:
    try:
        return dump_values(value)
    except (TypeError, DtypeMismatch) as error:
        raise HookFailed(f"{hook} {verb} what JSON cannot hold: {error}", hook=hook) from error
