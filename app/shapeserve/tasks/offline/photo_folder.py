"""Open a folder of photos, or one photo, as a table, whose one column has their paths."""

import os
from collections.abc import Iterator
from pathlib import Path

from shapeserve.errors import InvalidRequest
from shapeserve.tasks.images.formats import START_BYTES, SUFFIXES, format_of
from shapeserve.tasks.tables.table import Table

FILE = "file"


class PhotoFolder(Table):
    """Its photos in the order of their paths. Hidden names and links to folders are left out."""

    names = (FILE,)

    def __init__(self, given: Path) -> None:
        self.paths, self.other_files = list[Path](), 0
        self._folder, files = (given.parent, [given]) if given.is_file() else (given, _files(given))
        for path in files:
            if _is_photo(path):
                self.paths.append(path)
            else:
                self.other_files += 1
        if not self.paths:
            raise InvalidRequest(f"there is no photo in {str(given)!r}")
        self.numbers = range(len(self.paths))

    def column(self, index: int) -> list[str]:
        names = (os.fsencode(path.relative_to(self._folder)) for path in self.paths)
        return [name.decode(errors="backslashreplace") for name in names]

    def holds_lists(self, index: int) -> bool:
        return False

    def _keep(self, rows: slice) -> None:
        self.paths = self.paths[rows]


def _files(folder: Path) -> Iterator[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InvalidRequest(f"cannot read {str(folder)!r}: {error.strerror}") from error
    for path in paths:
        if os.path.isdir(path) and not path.is_symlink():
            yield from _files(path)
        else:
            yield path


def _is_photo(path: Path) -> bool:
    """Or is meant as one, so that it becomes a bad row and is not passed over."""
    if not os.path.isfile(path):  # a pipe would never end, and a dangling link is reported
        return not os.path.exists(path) and path.suffix.lower() in SUFFIXES
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return format_of(file.read(START_BYTES)) is not None
    except OSError:
        return True
