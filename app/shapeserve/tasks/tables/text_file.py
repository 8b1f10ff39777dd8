"""Read a text file in blocks of whole lines."""

import io
import json
from typing import IO

from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.tasks.tables.options import ReadOptions

BLOCK_CHARACTERS = 1 << 20
MAX_ROW_CHARACTERS = 64 << 20

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class TextFile:
    """Closing it closes the file."""

    def __init__(self, file: IO[bytes], options: ReadOptions) -> None:
        buffered = io.BufferedReader(file)  # type: ignore[type-var]
        start = buffered.peek(4)[:4]
        if start in _WORKBOOKS:
            raise InvalidRequest("the file is a workbook or an archive", hint="save it as CSV")
        found = json.detect_encoding(start)
        has_mark = found in ("utf-8-sig", "utf-16", "utf-32")
        self._encoding = found if has_mark else options.encoding or found
        # A bad byte becomes a surrogate, so that its line can be told.
        self._text = io.TextIOWrapper(buffered, self._encoding, "surrogateescape", newline="")
        self._options = options
        self.lines = 0  # read so far

    def close(self) -> None:
        self._text.close()

    def rewind(self) -> None:
        self._text.seek(0)
        self.lines = 0

    def read(self, size: int = BLOCK_CHARACTERS) -> str:
        """At least so many characters, up to the end of a line. Empty at the end of the file."""
        try:
            block = self._text.read(size) + (rest := self._text.readline(MAX_ROW_CHARACTERS))
        except UnicodeError as error:
            raise self._not_text(f"what follows line {self.lines}") from error
        if not block.isascii():
            try:
                block.encode()
            except UnicodeEncodeError as error:
                line = self.lines + count_lines(block[: error.start]) + 1
                raise self._not_text(f"line {line}") from None
        if len(rest) == MAX_ROW_CHARACTERS:
            raise row_too_long(self.lines + count_lines(block) + 1)
        if block and not block.endswith(("\n", "\r")):
            block += "\n"
        self.lines += count_lines(block)
        return block

    def _not_text(self, place: str) -> InvalidRequest:
        option = self._options.spelt("encoding", "cp1252")
        return InvalidRequest(
            f"{place} is not {self._encoding.removesuffix('-sig').upper()} text",
            hint=f"save the file as UTF-8, or name its code page, as in {option}",
        )


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def split_lines(text: str) -> io.StringIO:
    """With their ends. `str.splitlines` would also split at characters that end no line here."""
    return io.StringIO(text, newline="")


def row_too_long(line: int) -> TooLarge:
    return TooLarge(
        f"the row at line {line} has over {MAX_ROW_CHARACTERS} characters",
        hint="a quote may be left open",
        line=line,
        limit=MAX_ROW_CHARACTERS,
    )
