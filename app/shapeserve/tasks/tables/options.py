"""What a caller may say about a text file, where the file does not show it."""

import codecs
from dataclasses import dataclass
from typing import Any

from shapeserve.errors import InvalidRequest, quote

_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "point": ".", "semicolon": ";"}
_NOT_FOR_FILES = ("idna", "punycode", "undefined", "unicode-escape", "raw-unicode-escape")


@dataclass(frozen=True)
class ReadOptions:
    """None leaves it to the file."""

    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    quoting: bool | None = None  # whether quotes enclose cells
    verbatim: bool = False  # take texts and rows that look like mistakes as they are
    are_flags: bool = False  # for hints: whether they are given as flags, or in a query

    @classmethod
    def of(cls, *, are_flags: bool = False, **given: Any) -> "ReadOptions":
        for name in given.keys() & {"delimiter", "decimal", "thousands"}:
            given[name] = _WORDS.get(given[name], given[name])
        options = cls(are_flags=are_flags, **given)
        options._check()
        return options

    def spelt(self, name: str, value: str | bool) -> str:
        """An option as the caller would write it."""
        if isinstance(value, bool):
            flag = f"--{name}" if value else f"--no-{name}"
            return flag if self.are_flags else f"?{name}={str(value).lower()}"
        value = next((word for word, mark in _WORDS.items() if mark == value), value)
        return f"--{name} {value}" if self.are_flags else f"?{name}={value}"

    def _check(self) -> None:
        if (mark := self.delimiter) is not None and not _is_delimiter(mark):
            raise InvalidRequest(f"delimiter is one ASCII character or 'tab', got {quote(mark)}")
        if self.decimal not in (None, ".", ","):
            raise InvalidRequest(f"decimal is 'point' or 'comma', got {quote(self.decimal)}")
        if self.thousands not in (None, ".", ",", " ", "'"):
            got = quote(self.thousands)
            raise InvalidRequest(f"thousands is 'point', 'comma', 'space' or \"'\", got {got}")
        if self.decimal is not None and self.decimal == self.thousands:
            raise InvalidRequest("decimal and thousands cannot be the same mark")
        if self.encoding is not None and not _is_encoding(self.encoding):
            hint = "name one such as utf-8, cp1252, cp1251, gbk or shift_jis"
            raise InvalidRequest(f"unknown encoding {quote(self.encoding)}", hint=hint)


def _is_delimiter(mark: str) -> bool:
    return len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'


def _is_encoding(name: str) -> bool:
    try:
        "".encode(name)
        return codecs.lookup(name).name not in _NOT_FOR_FILES
    except (LookupError, ValueError):
        return False
