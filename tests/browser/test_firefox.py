"""The console's main jobs in Firefox, on a phone's screen."""

import json

import pytest

from tests.support.console import breaking_off
from tests.support.firefox import CONTROL, DOWN, ENTER, ESCAPE, RIGHT, TAB, firefox
from tests.support.graphs import scale
from tests.support.server import eventually, folder_of, output

pytestmark = pytest.mark.browser

REPLY = "[aria-label=Reply]"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.fixture
def visit(page, composed):
    """A logged error, a policy violation or an outside request fails the test."""
    roots = ["blob:", "data:"]

    def visit(model, tab="", root=str(composed.base_url)):
        roots.append(f"{root}/")
        page.open(f"{root}/ui#model={model}&tab={tab}", 360, 700)
        page.shows(model, "h1")
        return page

    yield visit
    is_too_wide = page.is_wider_than_the_screen()
    page.open("about:blank", 360, 700)
    faults = page.faults + [url for url in page.urls if not url.startswith(tuple(roots))]
    page.faults, page.urls = [], []
    assert (faults, is_too_wide) == ([], False)


def test_a_model_is_found_and_run_by_keyboard(visit):
    page = visit("diamond")

    page.tab_to("button", f"Models ({page.evaluate('document.querySelectorAll(`nav li`).length')})")
    page.press(ENTER)
    page.tab_to("searchbox", "Filter the models")
    page.press("d", DOWN, DOWN, DOWN, ENTER)
    page.shows("double", "h1")
    page.tab_to("textbox", "Request")
    eventually(lambda: page.evaluate("document.activeElement.value"))
    page.press(CONTROL + "a", *'{"inputs": [[7, 8]]}', CONTROL + ENTER)

    page.shows("16", REPLY)
    page.shows("Version 1", REPLY)


def test_an_upload_waits_for_its_confirmation(visit, composed, tmp_path):
    composed.upload("replaced", scale(2))
    page = visit("replaced", "shapes")

    page.tab_to("tab", "Shapes")
    page.press(RIGHT, RIGHT)
    page.shows("Next version".upper())
    page.press(*[TAB] * 4)  # past the three buttons of the kept versions
    page.choose_file(folder_of(tmp_path, next=scale(5)) / "next.onnx")
    page.tab_to("button", "Upload")
    page.press(ENTER)
    page.shows("Upload a new version of replaced?", "dialog")
    page.press(ESCAPE)
    eventually(lambda: not page.text("dialog"))
    assert composed.info("replaced")["version"] == "1"
    page.press(ENTER)  # the focus has come back
    page.shows("next.onnx serves in place of version 1", "dialog")
    page.press(TAB, ENTER)

    page.shows("Uploaded replaced as version 2.")
    assert output(composed.predict("replaced", [[1]])).item() == 5


def test_a_stream_is_shown_stopped_failed_and_cut_short(visit, composed, tmp_path):
    def send(*items):
        page.tap("textbox", "Text or JSON")
        page.press(CONTROL + "a", *json.dumps(items), CONTROL + ENTER)

    page = visit("teller")
    send("one", "refuse")
    page.shows("Not <i>that</i>", REPLY)

    page.tap("textbox", "Query")
    page.press(*f"note={tmp_path}/n")
    send("snow", " falls", "wait")
    page.shows("snow falls", REPLY)
    page.tab_to("button", "Stop")
    page.press(ENTER)
    page.shows("You stopped this reply", REPLY)
    eventually((tmp_path / "n.closed").exists)
    page.tab_to("button", "Download", most=5)

    with breaking_off(composed) as root:
        visit("teller", root=root)
        send()
        page.shows("cut short", REPLY)
        page.shows("one", f"{REPLY} pre")


def test_a_graph_fits_and_its_steps_are_links(visit):
    page = visit("tree")

    page.tab_to("link", "double#1", most=40)

    assert page.evaluate(
        "((box) => box.scrollWidth <= box.clientWidth)(document.querySelector('.graph'))"
    )
    page.press(ENTER)
    page.shows("double", "h1")
