import gzip
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapeserve.formats.foreign import ADVICE, describe_foreign
from tests.support.graphs import DIGITS
from tests.support.mindir import read


def field(number, content):
    high, low = divmod(len(content), 128)
    return bytes([number << 3 | 2, *([low | 128, high] if high else [low])]) + content


OPERATOR = field(1, b"x") + field(2, b"Data")
AIR = field(1, b"net") + field(7, field(1, b"graph") + 20 * field(6, OPERATOR)) + field(11, b"")


@pytest.mark.parametrize(
    ("data", "extension", "what"),
    [
        (AIR, ".air", "an AIR file"),
        (b"IMOD\x00\x01\x00\x00" + bytes(248), ".om", "an OM file"),
        (b"\x20\x00\x00\x00MSL2" + bytes(32), ".ms", "MindSpore Lite"),
        (b"<\x00\x00\x00MSL2" + bytes(64), ".ms", "MindSpore Lite"),
    ],
    ids=["air", "om", "ms", "ms that starts like a web page"],
)
def test_mindspores_other_formats_are_named_with_a_remedy(data, extension, what):
    sentence = describe_foreign(data)

    assert sentence == ADVICE[extension]
    assert what in sentence
    assert "mindir" in sentence.lower()


@pytest.mark.parametrize(
    ("what", "data"),
    {
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "zip archive": b"PK\x03\x04",
        "pickle": pickle.dumps({}),
        "HDF5": b"\x89HDF\r\n",
        "gzip": gzip.compress(b"", mtime=0),
        "web page": b"<!DOCTYPE html>",
    }.items(),
)
def test_common_mistakes_are_named(what, data):
    assert what in describe_foreign(data)


def test_other_files_are_not_misnamed_however_they_are_cut():
    for data in (DIGITS.read_bytes(), read("mlp"), b"\nnotes:\n\nnone\n"):
        assert {describe_foreign(data[:size]) for size in [*range(300), len(data)]} == {None}


@given(st.integers(0, len(AIR)), st.binary(max_size=8))
def test_damaged_bytes_raise_nothing(at, added):
    assert isinstance(describe_foreign(AIR[:at] + added + AIR[at + 1 :]), str | None)
