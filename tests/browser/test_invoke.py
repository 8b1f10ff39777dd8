"""Trying a model's hooks in the console."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.graphs import scale
from tests.support.server import Server, folder_of

pytestmark = pytest.mark.browser

HOOKS = """
import io

from PIL import Image

from shapeserve import HookReply
from shapeserve.errors import InvalidRequest


def preprocess(request):
    if not request.body:
        raise InvalidRequest("nothing was sent", hint="send a word")
    return [[len(request.body)]]


def postprocess(outputs, request):
    doubled = int(outputs["y"].item())
    if request.body == b"picture":
        Image.new("L", (doubled, 1)).save(png := io.BytesIO(), "png")
        return HookReply(png.getvalue(), "image/png")
    if request.body.startswith(b"<"):
        return HookReply(request.text, "text/html")
    if request.body == b"keys":
        return {"7": 0.9, "1": 0.03, "long": [0] * 5000, "last": ['a": b'], **request.query}
    if request.body == b"bytes":
        return b"raw"
    return {"type": request.content_type, "doubled": doubled, "large": 2**60 + 1}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("invoke"), hooked=scale(2), plain=scale(2))
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "hooked.toml").write_text('hooks = "hooks.py"')
    with Server(folder) as server:
        yield server


def send(console, text):
    console.role("textbox", "Text or JSON").fill(text)
    console.click("Run")
    return console.role("region", "Reply")


def test_hooks_are_sent_text_json_and_files_as_they_are(server, visit):
    console = visit(server, [400]).open("plain")
    expect(console.role("tab", "Invoke")).to_have_count(0)
    console.role("link", "hooked ready").click()

    expect(send(console, "雪")).to_contain_text(f'"text/plain", "doubled": 6, "large": {2**60 + 1}')
    expect(send(console, '{"a": 1}')).to_contain_text('"application/json", "doubled": 16')
    expect(send(console, "")).to_contain_text("Send a word")
    console.choose_file("photo.jpg", bytes(range(256)), "image/jpeg")
    console.click("Run")
    console.shows('"image/jpeg", "doubled": 512')


def test_a_hook_may_reply_with_a_picture_markup_or_bytes(server, visit):
    console = visit(server).open("hooked", "invoke")

    expect(send(console, "picture").get_by_role("img")).to_have_js_property("naturalWidth", 14)
    expect(send(console, "<b>bold</b>").locator("pre")).to_have_text("<b>bold</b>")
    expect(send(console, "bytes")).to_contain_text("application/octet-stream")


def test_a_query_is_sent_and_a_reply_keeps_all_its_keys_in_order(server, visit):
    console = visit(server).open("hooked", "invoke")

    console.role("textbox", "Query").fill("top=3&unit=°C")
    reply = send(console, "keys")

    keys = r'"7": 0.9,.*"1": 0.03,.*3002 more.*"last": \["a\\": b"],.*"top": "3",.*"unit": "°C"'
    expect(reply.locator("pre")).to_have_text(re.compile(keys, re.DOTALL))
