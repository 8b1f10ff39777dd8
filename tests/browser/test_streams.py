"""A reply of server-sent events in the console."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.console import breaking_off
from tests.support.server import eventually

pytestmark = pytest.mark.browser

READ_IN_PIECES = """async (text) => {
    const events = (await import("./ui/events.js")).eventReader();
    const found = [...new TextEncoder().encode(text)].flatMap((b) => events.take(Uint8Array.of(b)));
    return [found.map(({ type, data }) => [type, data]), events.isInsideAnEvent()];
}"""


def send(console, *items, note=None):
    console.role("textbox", "Text or JSON").fill(json.dumps(items))
    console.role("textbox", "Query").fill(f"note={note}" if note else "")
    console.click("Run")
    return console.role("region", "Reply")


def test_events_appear_as_they_come_and_can_be_stopped(composed, visit, tmp_path):
    console = visit(composed).open("teller", "invoke")
    text, events = (console.page.get_by_label(name, exact=True) for name in ("Text", "Events"))

    reply = send(console, "<b>雪", " falls", "wait", "!", note=tmp_path / "go")
    expect(text).to_have_text("<b>雪 falls")
    expect(reply).to_contain_text("Streaming")
    (tmp_path / "go").touch()
    expect(reply).to_contain_text("3 events")
    expect(text).to_have_text("<b>雪 falls!")
    expect(reply.locator(".message")).to_have_count(0)
    console.role("checkbox", "Join the events as text").uncheck()
    assert events.inner_text() == '"<b>雪"\n" falls"\n"!"\n'

    send(console, 2**60 + 1, "raw", "wait", note=tmp_path / "never")
    expect(events).to_have_text(f"{2**60 + 1} two lines")
    console.click("Stop")
    expect(reply).to_contain_text("You stopped this reply")
    eventually((tmp_path / "never.closed").exists)
    assert "data: two\ndata: lines" in console.download().path().read_text()

    send(console, "wait", note=tmp_path / "early")
    console.click("Stop")
    expect(reply).to_contain_text("You stopped this request")

    send(console, "x" * 60_000, "end", "refuse")
    expect(reply.locator(".bad")).to_have_text("Not <i>that</i>Ask for anotherinvalid_request")
    expect(reply).to_contain_text("Only the last 50,000 characters")
    assert text.inner_text() == "x" * 49_997 + "end"


def test_a_broken_stream_is_cut_short_and_events_may_be_split_anywhere(composed, visit):
    with breaking_off(composed) as root:
        console = visit(root, ["net"]).open("teller", "invoke")

        reply = send(console, "one", "two")

        expect(reply.locator(".bad")).to_contain_text("cut short")
        expect(reply).to_contain_text("1 event")
        stream = ":\ndata: 雪\r\ndata:  b\r\n\r\n:\n\nevent: error\ndata:\n\ndata: half"
        found = console.page.evaluate(READ_IN_PIECES, stream)
        assert found == [[["", "雪\n b"], ["error", ""]], True]
        console.page.close()


def test_copied_code_prints_the_events(composed, visit, tmp_path):
    console = visit(composed).open("teller", "invoke")
    send(console, "it's", {"n": True}, note=tmp_path / "note")

    for language, program, part, printed in (
        ("curl", "bash", "curl -N", 'data: "it\'s"\n\ndata: {"n":true}\n\n'),
        ("Python", sys.executable, "client.events(", "it's\n{'n': True}\n"),
    ):
        console.click(f"Copy as {language}")
        expect(code := console.page.get_by_label("Code")).to_contain_text(part)
        ran = subprocess.run([program], input=code.inner_text(), capture_output=True, text=True)
        assert ran.stdout == printed, ran.stderr
