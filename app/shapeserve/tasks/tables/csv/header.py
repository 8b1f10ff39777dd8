"""Find a CSV file's header and delimiter: those that give the columns which the model takes."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from shapeserve.errors import InvalidRequest, listing
from shapeserve.tasks.tables.csv.numbers import is_value_word, looks_like_number
from shapeserve.tasks.tables.layout import NAME_THEM, Layout
from shapeserve.tasks.tables.names import exported, folded, is_unnamed
from shapeserve.tasks.tables.options import ReadOptions
from shapeserve.tasks.tables.table import check_width
from shapeserve.tasks.tables.text_file import split_lines

MAX_LINES_ABOVE = 100
_MAX_HEADER_LINES = 10  # a heading may be wrapped
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    pads_cells: bool  # whether a space follows each delimiter
    start: int  # how many lines lie above it
    lines: int  # how many lie above the first row
    characters: int  # likewise
    options: ReadOptions


def find_header(text: str, layout: Layout, options: ReadOptions) -> Header:
    """`text` is the start of the file. Without a row that fits, gives the one that fits best."""
    layout.require_rows()
    if layout.width is None or not (layout.is_named or layout.goes_by_position):
        raise layout.lacks_names(layout.unnamed[0])
    if not text.strip():
        raise InvalidRequest("the file is empty")
    lines = [*islice(split_lines(text), MAX_LINES_ABOVE + _MAX_HEADER_LINES)]
    if options.header is not False and layout.is_named:
        header, count = _by_name(lines, layout, options)
        if count or not layout.goes_by_position:
            if not count and all(map(looks_like_number, header.names)):
                raise _first_row_unclear(header, options)
            return header
    return _by_position(lines, layout, options)


def read_rows(
    lines: list[str],
    delimiter: str,
    options: ReadOptions,
    *,
    pads_cells: bool,
    strict: bool = False,
) -> Any:
    """The standard library's reader."""
    quoting: Any = csv.QUOTE_NONE if options.quoting is False else csv.QUOTE_MINIMAL
    return csv.reader(
        lines, delimiter=delimiter, skipinitialspace=pads_cells, quoting=quoting, strict=strict
    )


def _rows(lines: list[str], options: ReadOptions) -> Iterator[list[Header]]:
    """Each line that is not empty as a header, by each delimiter, with the most cells first."""
    for start in range(min(len(lines), MAX_LINES_ABOVE + 1)):
        own, found = lines[start : start + _MAX_HEADER_LINES], []
        for mark in options.delimiter or _DELIMITERS:
            reader = read_rows(own, mark, options, pads_cells=mark != " ")
            with suppress(csv.Error):
                names, end = next(reader), start + reader.line_num
                pads = mark != " " and 0 < len(names) - 1 <= own[0].count(f"{mark} ")
                size = sum(map(len, lines[:end]))
                pads &= not options.verbatim
                found.append(Header(names, mark, pads, start, end, size, options))
        found.sort(key=_likeliest_first)
        if found and "".join(found[0].names).strip():
            check_width(len(found[0].names))
            yield found


def _likeliest_first(header: Header) -> tuple[int, bool, bool]:
    """Commas may be decimal marks, as in `1,5;2,5;3`."""
    are_numbers = all(map(looks_like_number, header.names))
    return -len(header.names), not are_numbers, header.delimiter == header.options.decimal


def _by_name(lines: list[str], layout: Layout, options: ReadOptions) -> tuple[Header, int]:
    """Also gives how many of the model's columns it has."""
    wanted, best = {exported(folded(name)) for name in layout.names}, None

    def matches(header: Header) -> int:
        return len(wanted.intersection(exported(folded(name)) for name in header.names))

    rows, above = _rows(lines, options), list[Header]()
    for headers in rows:
        if above and above[-1].lines < headers[0].start:
            above.clear()  # an empty line sets a title apart
        for header in headers:
            if (count := matches(header)) == len(wanted):
                _refuse_rows_above(header, above, wanted)
                if _width(header) == 1:  # a title may be the one column's name
                    below = (h for h in next(rows, ()) if _width(h) > 1 and not _has_number(h))
                    header = next(filter(matches, below), header)
                return header, count
            if best is None or count > best[1]:
                best = header, count
        above += headers
    if best is None:
        raise InvalidRequest(f"the file has no header in its first {MAX_LINES_ABOVE} lines")
    return best


def _refuse_rows_above(header: Header, above: list[Header], wanted: set[str]) -> None:
    """A cell may hold the one column's name, and sorting a file moves its header among the rows."""
    places = [at for at, name in enumerate(header.names) if exported(folded(name)) in wanted]
    rows = [
        line
        for line in above
        if (line.delimiter, len(line.names)) == (header.delimiter, len(header.names))
        and all(line.names[at].strip() for at in places)
        and (len(line.names) == 1 or "".join(line.names[1:]).strip())
    ]
    if len(rows) >= min(len(wanted), 2):
        names = listing([header.names[at] for at in places])
        raise InvalidRequest(
            f"line {header.start + 1} has {names}, but what is above it may be rows and no title",
            hint=f"put the model's column names in line {rows[0].start + 1}, "
            "or an empty line below the title",
            line=header.start + 1,
        )


def _by_position(lines: list[str], layout: Layout, options: ReadOptions) -> Header:
    """Only lines with no number in them are taken for a title, and only above a header."""
    takes_text = any(spec.dtype.kind == "string" for spec in layout.inputs)
    widest = 0
    for headers in _rows(lines, options):
        for header in headers:
            if options.header is False and len(header.names) == layout.width:
                above = lines[: header.start]
                return header._replace(
                    names=[*map(str, range(len(header.names)))],
                    lines=len(above),
                    characters=sum(map(len, above)),
                )
            if _width(header) == layout.width and options.header is not False:
                if options.header is None and (takes_text or _has_number(header)):
                    raise _first_row_unclear(header, options)
                return header
        widest = max(widest, _width(headers[0]))
        if options.header is False or takes_text or _has_number(headers[0]):
            if options.header is None and len(headers[0].names) == layout.width:
                raise _first_row_unclear(headers[0], options)
            break
    if layout.is_named and options.header is not False:
        return _by_name(lines, layout, options)[0]
    raise layout.wrong_width(widest)


def _width(header: Header) -> int:
    return sum(not is_unnamed(name) for name in header.names)


def _has_number(header: Header) -> bool:
    return any(map(looks_like_number, header.names)) or all(map(is_value_word, header.names))


def _first_row_unclear(header: Header, options: ReadOptions) -> InvalidRequest:
    yes, no = options.spelt("header", True), options.spelt("header", False)
    return InvalidRequest(
        f"line {header.start + 1} may be a header or a row",
        hint=f"say which with {yes} or {no}, or {NAME_THEM}",
        line=header.start + 1,
    )
