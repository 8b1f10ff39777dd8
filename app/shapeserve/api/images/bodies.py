"""Find the photos in a request: its whole body, or the files of a form."""

from typing import NamedTuple

from shapeserve.api.core.request_context import RequestContext
from shapeserve.api.native.forms import media_type, read_multipart
from shapeserve.errors import InvalidRequest, quote
from shapeserve.tasks.images.formats import format_of
from shapeserve.wire import Body

_FORM = "multipart/form-data"
_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
# For OpenAPI.
PHOTO_CONTENT = {
    **{f"image/{kind}": {"schema": _FILE} for kind in ("jpeg", "png", "webp")},
    _FORM: {"schema": _FILES},
}


class PhotoFile(NamedTuple):
    data: Body
    name: str  # for an error


def has_photos(request: RequestContext, body: Body) -> bool:
    """Call only for a body that is of no other kind, since a stated type is often wrong."""
    stated = media_type(request.header(b"content-type"))
    return bool(format_of(body)) or stated == _FORM or stated.startswith("image/")


def read_photos(request: RequestContext, body: Body) -> tuple[list[PhotoFile], dict[str, str]]:
    """Also gives a form's other fields."""
    stated = request.header(b"content-type")
    if media_type(stated) != _FORM or format_of(body):
        return [PhotoFile(body, "the body")], {}
    fields, files = read_multipart(bytes(body), stated)
    if not files:
        hint = "with curl, write -F file=@PATH; no URL is fetched"
        raise InvalidRequest("the form has no file", hint=hint)
    names = (f"file {at} of the form, {quote(file.filename)}," for at, file in enumerate(files))
    return [PhotoFile(file.body, name) for file, name in zip(files, names, strict=True)], fields


def is_stripped(request: RequestContext, data: Body) -> bool:
    """Whether an image that cannot be read looks as `curl -d @FILE` leaves one."""
    is_curl = media_type(request.header(b"content-type")) == "application/x-www-form-urlencoded"
    return is_curl and format_of(data) is not None and b"\n" not in data and b"\r" not in data
