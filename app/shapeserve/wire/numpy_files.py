"""`.npy` and `.npz` bodies. Sizes are checked before reading, and pickles are refused."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shapeserve.errors import InvalidRequest, quote
from shapeserve.tensors.dtypes import Array, widen
from shapeserve.tensors.signature import Signature, Tensors, Value
from shapeserve.wire import Body
from shapeserve.wire.limits import Limits

_NPY_MAGIC = b"\x93NUMPY"
NUMPY_MAGIC = (_NPY_MAGIC, b"PK\x03\x04", b"PK\x05\x06")

_PIECE_BYTES = 1 << 20
_HEADER_READERS = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0}
_BAD_HEADER = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError)
_BAD_ZIP = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    ValueError,
    RuntimeError,
    OverflowError,
)


def decode_numpy(body: Body, signature: Signature, limits: Limits) -> Tensors:
    """An `.npy` is the only input; an `.npz` holds inputs by name."""
    arrays = {"arr_0": read_npy(body)} if body.startswith(_NPY_MAGIC) else read_npz(body, limits)
    if list(arrays) == ["arr_0"] and "arr_0" not in signature.inputs:  # numpy's name for no name
        arrays = {signature.only_input().name: arrays["arr_0"]}
    for name, array in arrays.items():
        limits.check_tensor(name, array.shape, signature.input(name).dtype)
    return signature.convert(arrays)


def expanded_size(body: Body) -> int:
    """Of a compressed `.npz`, by its directory."""
    with suppress(*_BAD_ZIP):
        if not body.startswith(_NPY_MAGIC):
            with zipfile.ZipFile(io.BytesIO(body)) as archive:
                return max(len(body), sum(member.file_size for member in archive.infolist()))
    return len(body)


def read_npy(body: Body, what: str = "the body") -> Array:
    """A view of the body, so a header cannot ask for more memory than was sent."""
    try:
        width = 2 if body[6:7] == b"\x01" else 4  # of the header's length, by the format's version
        start = 8 + width + int.from_bytes(body[8 : 8 + width], "little")
        shape, fortran_order, dtype = _read_header(bytes(body[:start]))
        if dtype.hasobject:
            raise ValueError("it holds pickled objects; save text with dtype=str")
        size, sent = math.prod(shape) * dtype.itemsize, len(body) - start
        if size != sent or min(shape, default=0) < 0:
            raise ValueError(f"shape {list(shape)} of {dtype} takes {size} bytes, got {sent}")
        flat = np.frombuffer(body, dtype, offset=start)
        if dtype.kind == "U" and (flat.view(f"{dtype.byteorder}u4") > 0x10FFFF).any():
            raise ValueError("its text is not Unicode")
        if dtype.kind == "b" and (flat.view(np.uint8) > 1).any():
            raise ValueError("it has a bool that is neither 0 nor 1")
        return flat.reshape(shape, order="F" if fortran_order else "C")
    except _BAD_HEADER as error:
        raise InvalidRequest(f"{what} is not a valid .npy array: {str(error)[:200]}") from error


@lru_cache(maxsize=256)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached, because numpy parses the header as Python. It refuses headers over 10,000 bytes."""
    stream = io.BytesIO(header)
    major, _ = npy.read_magic(stream)
    with warnings.catch_warnings(action="ignore"):
        return _HEADER_READERS[min(major, 2)](stream)


def read_npz(body: Body, limits: Limits) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            members = archive.infolist()
            limits.check_body(sum(member.file_size for member in members), "the expanded body")
            for member in members:
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise InvalidRequest(f"{quote(name)} is given twice")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("numpy writes only stored and deflated members")
                # One `read` would hold the GIL, and inflate more than the directory declared.
                with archive.open(member) as stream:
                    starts = range(0, member.file_size, _PIECE_BYTES)
                    pieces = [stream.read(_PIECE_BYTES) for _ in starts]
                arrays[name] = read_npy(b"".join(pieces), quote(name))
    except _BAD_ZIP as error:
        raise InvalidRequest(f"the body is not a valid .npz file: {str(error)[:200]}") from error
    return arrays


def write_npz(arrays: Mapping[str, Value]) -> bytes:
    """Absent optionals are left out."""
    # `np.savez` takes the names as keywords, and would trip on an output called "file".
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            if array is None:
                continue
            if not isinstance(array, np.ndarray):
                raise InvalidRequest(f"{name!r} is not a tensor, so ask for JSON", tensor=name)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, _portable(array), allow_pickle=False)
    return buffer.getvalue()


def is_plain(value: object) -> bool:
    """Whether it comes out of an `.npz` as it went in."""
    return isinstance(value, np.ndarray) and value.dtype.kind != "O" and widen(value) is value


def _portable(array: Array) -> Array:
    """In a dtype that plain `np.load` reads."""
    return array.astype(str) if array.dtype.kind == "O" else widen(array)
