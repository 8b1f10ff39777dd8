"""The list, with a thousand models."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.graphs import scale
from tests.support.server import Server, eventually, folder_of

pytestmark = pytest.mark.browser

TWINS = [f"{'a-long-name-' * 4}{end}" for end in ("east", "west")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ids = [*TWINS, "spoilt", *(f"m-{number:03}" for number in range(996))]
    models = dict.fromkeys(ids, scale(2)) | {"broken": b"not a model"}
    folder = folder_of(tmp_path_factory.mktemp("list"), **models)
    with Server(folder, "--load=on-demand") as server:
        for id in "broken", "spoilt", "m-500":
            server.predict(id, [[1]])
        folder_of(folder, spoilt=b"no longer a model")
        eventually(lambda: "reason" in server.info("spoilt"))
        yield server


def links(console):
    return console.page.locator("nav a")


def test_failures_and_residency_are_counted_and_narrow_the_list(server, visit):
    console = visit(server).open("m-500")
    counts = console.role("group", "Show only").get_by_role("button")

    expect(links(console)).to_have_count(1000)
    expect(counts).to_have_text(["2 failing", "2 in memory", "997 available"])
    expect(console.page.locator("nav [aria-current]")).to_be_in_viewport()
    expect(console.page.locator("nav")).to_contain_text(re.compile(r"\d \w+ of models in memory"))
    counts.first.click()
    expect(links(console)).to_have_text(["broken failed", "spoilt ready, load failed"])
    expect(links(console).locator(".state.failed")).to_have_count(2)
    counts.nth(1).click()
    expect(links(console)).to_have_text([re.compile("m-500"), re.compile("spoilt")])
    counts.nth(1).click()

    console.role("searchbox", "Filter the models").fill("LONG st")
    expect(links(console).locator(".name")).to_have_text(TWINS)
    for name in links(console).locator(".name").all():
        assert name.evaluate("(node) => node.scrollWidth <= node.clientWidth")  # none of it is cut


def test_the_list_is_one_stop_for_the_keyboard_and_polling_leaves_it_in_place(server, visit):
    console = visit(server).open("m-500")
    keyboard, last = console.page.keyboard, links(console).nth(989)

    console.tab_to(console.page.locator("nav [aria-current]"))
    for key in "End", "PageUp":
        keyboard.press(key)
    expect(last).to_be_focused()
    server.post("/models/m-987/unload")
    expect(links(console).nth(990)).to_have_text("m-987 unloaded")

    expect(last).to_be_focused()
    expect(last).to_be_in_viewport()
    console.tab_to(console.page.locator("[role=tab][aria-selected=true]"), most=1)
    server.post("/models/m-987/load")


def test_on_a_phone_the_list_is_folded_away_and_the_counts_are_not(server, visit):
    console = visit(server, viewport={"width": 320, "height": 640}).open("m-500")

    expect(console.role("button", "2 failing")).to_be_in_viewport()
    expect(links(console).first).to_be_hidden()
    console.click("Models (1,000)")
    assert not console.is_wider_than_the_screen()
    console.role("searchbox", "Filter the models").fill("spo")
    console.page.keyboard.press("Enter")

    expect(console.page.get_by_role("heading", level=1)).to_have_text("spoilt")
    expect(console.page.get_by_role("heading", level=1)).to_be_in_viewport()
    expect(links(console).first).to_be_hidden()
