"""Tell what kind of image file some bytes are. Their name and their stated type are often wrong."""

import re
from functools import cache
from importlib.util import find_spec

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".jxl")
START_BYTES = 16
# Those after WebP are known only so that a refusal can name them.
_START = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG)|(?P<WebP>RIFF.{4}WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{4}\0{4})|(?P<TIFF>II\*\0|MM\0\*)|(?P<AVIF>\0\0..ftypavi[fs])"
    rb"|(?P<HEIC>\0\0..ftyp(hei[cxms]|hev[cx]|m[is]f1))",
    re.DOTALL,
)


def format_of(data: bytes | bytearray) -> str | None:
    found = _START.match(data[:START_BYTES])
    return found.lastgroup if found else None


@cache
def can_decode() -> bool:
    return find_spec("PIL") is not None
