"""A pipeline in the console: its graph, its steps' times, and what it is not offered."""

import re
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.support.server import eventually

pytestmark = pytest.mark.browser

BOXES = """(nodes) => nodes.map((node) => {
    const { left, top, right, bottom } = node.getBoundingClientRect();
    return [left, top, right, bottom];
})"""


def step(console, path):
    return console.role("group", f"Step {path}")


def test_its_graph_has_branches_nested_steps_times_and_links(composed, visit):
    console = visit(composed).open("diamond", "steps")
    page = console.page

    def top(part):
        return part.bounding_box()["y"]

    first, last = console.role("img", "input x").first, console.role("img", "output y").last
    twice, triple, add = (step(console, name) for name in ("twice", "triple", "add"))
    expect(step(console, "twice/double#2")).to_be_visible()
    assert top(first) < top(twice) == top(triple) < top(add) < top(last)
    expect(page.locator(".edge")).to_have_count(6 + 3)
    expect(triple).to_contain_text("version 1x → <b>rightno requests")
    console.shows("all the callers of that step's model, and not only this pipeline")

    composed.predict("diamond", {"x": [[1]]})
    composed.predict("triple", {"x": [[1]]})
    time = triple.locator(".time")
    expect(time).to_have_attribute("title", "2 requests to triple, from all its callers")
    console.role("combobox", "Times").select_option("recent")
    eventually(
        lambda: composed.predict("triple", [[1]]) and re.search(r"\d m?s$", time.inner_text())
    )

    console.tab_to(console.role("button", "2 steps"))
    page.keyboard.press("Enter")
    expect(step(console, "twice/double#2")).to_have_count(0)
    expect(console.role("button", "2 steps")).to_be_focused()
    console.tab_to(add.get_by_role("link"))
    expect(page.locator(".edge.lit")).to_have_count(3)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("add")


def test_twenty_steps_fit_any_screen_without_overlap(composed, visit):
    console = visit(composed).open("tree", "steps")
    boxes = console.page.locator(".graph foreignObject")

    for width in 1280, 320:
        console.page.set_viewport_size({"width": width, "height": 700})
        console.page.wait_for_function(
            "(box) => box.scrollWidth <= box.clientWidth",
            arg=console.page.locator(".graph").element_handle(),
        )
        expect(boxes).to_have_count(20 + 2 + 4)
        for a, b in combinations(boxes.evaluate_all(BOXES), 2):
            assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
        assert not console.is_wider_than_the_screen()


def test_it_is_offered_only_what_it_can_do(composed, visit):
    console = visit(composed).open("diamond")
    tabs, buttons = (
        console.page.get_by_role("tab"),
        console.page.get_by_role("tabpanel").get_by_role("button"),
    )

    expect(console.run()).to_contain_text("left")
    expect(tabs).to_have_text(["Steps", "Predict", "Shapes", "Versions"])
    console.open("diamond", "shapes").shows("A pipeline has no resize")
    expect(buttons).to_have_count(0)
    console.open("diamond", "versions").confirm("Unload")
    expect(buttons).to_have_text(["Load", "Delete model"])
    expect(tabs).to_have_text(["Predict", "Shapes", "Versions"])
    console.confirm("Load")
    expect(buttons).to_have_text(["Unload", "Delete model"])

    console.role("link", "teller ready").click()
    expect(tabs).to_have_text(["Invoke", "Versions"])
    expect(console.role("tab", "Invoke")).to_have_attribute("aria-selected", "true")
    console.click("Add model")
    console.role("textbox", "Id").fill("diamond")
    console.shows("That is a pipeline")
