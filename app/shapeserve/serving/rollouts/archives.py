"""Unpack an upload that is a model's whole folder, as a zip or a tar archive."""

import gzip
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from shapeserve.errors import InvalidModel, TooLarge, listing, quote
from shapeserve.files import sync_folder
from shapeserve.serving.sources.triton.config import CONFIG_FILE
from shapeserve.serving.state.store import storage_errors
from shapeserve.wire.compression import GZIP_MAGIC

MAX_ENTRIES = 10_000
_MAX_PATH_BYTES, _MAX_NAME_BYTES, _MAX_DEPTH = 1024, 255, 16
_MAX_HEADER_BYTES = 1 << 20  # tarfile reads an entry's extended header whole
_CHUNK_BYTES = 1 << 20
_MODELS = (".onnx", ".ort", ".mindir")
_ZIP = b"PK\x03\x04"
_XZ_AND_BZIP2 = b"\xfd7zXZ\0", b"BZh"
_DAMAGED = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError),
    *(ValueError, RuntimeError, OSError),  # among them: a password, and an unknown compression
)


class _Entry(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a link or a device


def is_archive(path: Path) -> bool:
    with storage_errors(), path.open("rb") as file:
        start = file.read(262)
    if start.startswith(_XZ_AND_BZIP2):
        raise InvalidModel(
            "the upload is packed with xz or bzip2", hint="use zip, or tar with gzip"
        )
    return start.startswith((_ZIP, GZIP_MAGIC)) or start[257:] == b"ustar"


def unpack(archive: Path, folder: Path, max_bytes: int) -> str:
    """Blocks until the files are on the disk. Gives the model's path inside `folder`."""
    names, left = list[PurePosixPath](), max_bytes
    try:
        with archive.open("rb") as file:
            for count, entry in enumerate(_entries(file)):
                if count == MAX_ENTRIES or (left := left - entry.size) < 0:
                    raise TooLarge(
                        f"the archive holds over {MAX_ENTRIES} entries, or over {max_bytes} bytes "
                        "(--max-upload-bytes)"
                    )
                if (name := _kept_name(entry)) and entry.content:
                    _write(entry.content, folder / name, name)
                    names.append(name)
    except _DAMAGED as error:
        raise InvalidModel(
            f"the upload is no whole zip or tar archive: {quote(str(error))}",
            hint="send a lone model as it is, with no compression",
        ) from None
    with storage_errors():
        for inner in {folder.parent, *(folder / up for name in names for up in name.parents)}:
            sync_folder(inner)
    return str(_model_among(names))


def _entries(file: IO[bytes]) -> Iterator[_Entry]:
    """A folder's name ends in a slash."""
    start = file.read(4)
    file.seek(0)
    if start == _ZIP:
        with zipfile.ZipFile(file) as zipped:
            for info in zipped.infolist():
                # The others can expand without bound in one read.
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("its compression is not deflate")
                with zipped.open(info) as content:
                    is_link = stat.S_ISLNK(info.external_attr >> 16)
                    name = info.filename.replace("\\", "/")  # as older Windows tools write it
                    yield _Entry(name, info.file_size, None if is_link else content)
        return
    stream = gzip.GzipFile(fileobj=file) if start.startswith(GZIP_MAGIC) else file
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=_ShortHeader) as tar:
        for member in tar:
            data = tar.extractfile(member) if member.isreg() else None
            yield _Entry(member.name + "/" * member.isdir(), max(member.size, 0), data)
        # tarfile takes a file that is cut off between two entries for a whole one.
        stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        stream.read(_CHUNK_BYTES)  # gzip's checksum follows the padding


class _ShortHeader(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_ShortHeader":
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.size > _MAX_HEADER_BYTES and not header.isreg()):
            raise ValueError("an entry's header is too long")
        return header


def _kept_name(entry: _Entry) -> PurePosixPath | None:
    """None for a folder, and for what tools leave beside a model. Code is never stored."""
    name, encoded = PurePosixPath(entry.name), os.fsencode(entry.name)
    if name.is_absolute() or ".." in name.parts:
        raise InvalidModel(f"{quote(entry.name)} lies outside the archive")
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in name.parts)
    if is_hidden or not name.parts or entry.name.endswith("/") or name.suffix == ".py":
        return None
    longest = max(map(len, encoded.split(b"/")))
    if len(encoded) > _MAX_PATH_BYTES or longest > _MAX_NAME_BYTES or len(name.parts) > _MAX_DEPTH:
        raise InvalidModel(f"the path {quote(entry.name)} is too long")
    if encoded.decode(errors="ignore") != entry.name:
        raise InvalidModel(f"the path {quote(entry.name)} is not UTF-8", hint="rename it")
    if entry.content is None:
        raise InvalidModel(
            f"{quote(entry.name)} is a link, and not a file",
            hint="pack the files themselves, as `tar --dereference --hard-dereference` does",
        )
    if name.suffix.lower() == ".toml" or name.name == CONFIG_FILE:
        raise InvalidModel(
            f"an upload can bring no settings and no hooks, so leave out {quote(entry.name)}",
            hint="the settings file in the served folder applies to every version",
        )
    return name


def _write(content: IO[bytes], path: Path, name: PurePosixPath) -> None:
    with storage_errors():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("xb")
        except (FileExistsError, NotADirectoryError):
            raise InvalidModel(f"{quote(str(name))} is in the archive twice") from None
    with file:
        while chunk := content.read(_CHUNK_BYTES):
            with storage_errors():
                file.write(chunk)
        with storage_errors():
            file.flush()
            os.fsync(file.fileno())


def _model_among(names: list[PurePosixPath]) -> PurePosixPath:
    models = [name for name in names if name.suffix.lower() in _MODELS]
    if not models:
        raise InvalidModel(
            "the archive holds no ONNX file",
            hint="if it is a PyTorch or Keras checkpoint, export the model to ONNX",
        )
    usual = [name for name in models if name.name == "model.onnx"]
    if len(usual or models) > 1:
        hint = "leave one" if usual else "leave one, or name one model.onnx"
        raise InvalidModel(
            f"the archive holds several models: {listing([*map(str, models)])}", hint=hint
        )
    return (usual or models)[0]
