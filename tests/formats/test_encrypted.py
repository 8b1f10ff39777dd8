import codecs
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapeserve.errors import InvalidModel, InvalidSettings
from shapeserve.formats import encrypted
from shapeserve.formats.encrypted import WrongKey, cipher_of, decrypt, encrypt, key_candidates
from tests.support.mindir import ENCRYPTED, KEY, assert_gives, case, convert

MODES = {"gcm": "AES-GCM", "cbc": "AES-CBC"}
PLAIN = (ENCRYPTED / "tiny.onnx").read_bytes()
OTHER_KEY = b"ANOTHER-FAKE-KEY"

each_mode = pytest.mark.parametrize("mode", MODES)


def sealed(mode, variant=""):
    return (ENCRYPTED / f"tiny.{mode}{variant}.onnx").read_bytes()


@each_mode
@pytest.mark.parametrize("variant", ["", ".blocks"])
def test_what_mindspore_encrypted_opens(mode, variant):
    data = sealed(mode, variant)

    assert cipher_of(data) == MODES[mode]
    assert decrypt(data, KEY) == decrypt(data, KEY, MODES[mode]) == PLAIN


@each_mode
def test_an_encrypted_export_gives_mindspores_results(mode):
    data = decrypt((ENCRYPTED / f"mlp.{mode}.mindir").read_bytes(), KEY)

    assert_gives(convert(data), *case("mlp"))


@each_mode
def test_we_write_mindspores_bytes_given_its_iv(mode, monkeypatch):
    start = 28 if mode == "gcm" else 12
    monkeypatch.setattr(encrypted.os, "urandom", lambda size: sealed(mode)[start : start + size])

    assert encrypt(PLAIN, KEY, MODES[mode]) == sealed(mode)


@each_mode
@pytest.mark.parametrize("key_size", [16, 24, 32])
@pytest.mark.parametrize(("size", "blocks"), [(0, 1), (31, 1), (32, 1), (33, 2), (96, 3)])
def test_long_data_is_cut_into_blocks(mode, key_size, size, blocks, monkeypatch):
    monkeypatch.setattr(encrypted, "BLOCK_BYTES", 32)
    key = bytes(range(key_size))
    data = encrypt(PLAIN[:size], key, MODES[mode])

    assert data.count(data[:4]) == blocks
    assert decrypt(data, key) == PLAIN[:size]


@each_mode
def test_no_two_blocks_share_an_iv(mode, monkeypatch):
    monkeypatch.setattr(encrypted, "BLOCK_BYTES", 32)
    data = encrypt(bytes(64), KEY, MODES[mode])

    assert data[: len(data) // 2] != data[len(data) // 2 :]


@each_mode
def test_a_wrong_key_says_so_without_showing_it(mode):
    with pytest.raises(WrongKey, match="wrong key") as caught:
        decrypt(sealed(mode), OTHER_KEY)

    assert "FAKE" not in str(caught.value.to_json())


@each_mode
def test_a_cut_file_is_not_blamed_on_the_key(mode):
    for size in range(4, len(sealed(mode))):
        with pytest.raises(InvalidModel, match="truncated: block 1") as caught:
            decrypt(sealed(mode)[:size], OTHER_KEY)
        assert not isinstance(caught.value, WrongKey)


def test_damage_after_the_key_is_proved_is_not_blamed_on_it():
    data = bytearray(sealed("gcm", ".blocks"))
    data[-1] ^= 1

    with pytest.raises(InvalidModel, match="block 3 fails authentication") as caught:
        decrypt(bytes(data), KEY)
    assert not isinstance(caught.value, WrongKey)


@pytest.mark.parametrize(
    ("data", "mode", "message"),
    [
        (PLAIN, None, "not encrypted"),
        (b"", None, "not encrypted"),
        (sealed("gcm"), "AES-CBC", "encrypted with AES-GCM, not AES-CBC"),
        (b"\xda" + sealed("cbc")[1:], None, "SM4-CBC, which is not supported"),
        (sealed("gcm") + sealed("cbc"), None, "block 2 does not start like an AES-GCM block"),
        (sealed("cbc") + b"\n", None, "block 2 does not start"),
        (sealed("cbc")[:8] + b"\x0c" + sealed("cbc")[9:], None, "lengths that disagree"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_other_faults_say_what_is_wrong(data, mode, message):
    with pytest.raises(InvalidModel, match=message):
        decrypt(data, KEY, mode)


@pytest.mark.parametrize("operation", [encrypt, decrypt])
@pytest.mark.parametrize(
    ("key", "mode"), [(KEY[:15], "AES-GCM"), (KEY.decode(), "AES-GCM"), (KEY, KEY.decode())]
)
def test_a_bad_key_or_mode_is_a_bad_setting_and_is_not_shown(operation, key, mode):
    with pytest.raises(InvalidSettings) as caught:
        operation(sealed("gcm"), key, mode)

    assert "FAKE" not in str(caught.value.to_json())


def test_a_declared_length_allocates_nothing():
    size = 2**32 - 32
    data = sealed("cbc")[:4] + struct.pack("<II16sI", size + 24, 16, bytes(16), size)
    tracemalloc.start()
    with pytest.raises(InvalidModel, match="truncated"):
        decrypt(data, KEY)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 1 << 20


@settings(max_examples=300)
@given(st.sampled_from(list(MODES)), st.integers(0, 700), st.integers(0, 8), st.binary(max_size=8))
def test_damage_raises_only_our_error_and_gcm_returns_no_forgery(mode, at, dropped, added):
    data = sealed(mode, ".blocks")
    try:
        opened = decrypt(data[:at] + added + data[at + dropped :], KEY)
    except InvalidModel:
        return
    assert opened == PLAIN if mode == "gcm" else len(opened) <= len(data)


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n"])
@pytest.mark.parametrize("key", [KEY, b"\xff" * 24, b"\xab" * 32])
def test_a_key_file_holds_raw_bytes_or_hex(start, end, key):
    for content in (key, key.hex().encode(), key.hex().upper().encode()):
        assert key_candidates(start + content + end)[0] == key


def test_a_key_file_from_powershell_is_read():
    assert KEY in key_candidates(f"{KEY.hex()}\r\n".encode("utf-16"))


def test_what_could_be_hex_or_raw_is_both():
    assert key_candidates(KEY.hex().encode() + b"\n") == [KEY, KEY.hex().encode()]


@given(st.binary(min_size=15, max_size=15), st.sampled_from([b"\n", b"\r", b" "]))
def test_a_raw_key_may_end_in_white_space(start, last):
    for end in (b"", b"\n", b"\r\n"):
        assert start + last in key_candidates(start + last + end)


@pytest.mark.parametrize("content", [b"", b"\n", b"FAKE-SHORT\n", b"ab" * 20])
def test_a_key_file_with_no_key_is_refused_without_showing_it(content):
    with pytest.raises(InvalidSettings, match="16, 24 or 32 bytes") as caught:
        key_candidates(content)

    assert "FAKE" not in str(caught.value)
