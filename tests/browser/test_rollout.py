"""A rollout, from its one page."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console import upload
from tests.support.graphs import dense, scale
from tests.support.server import Server, folder_of, output

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"m": scale(2), "wide": dense(4, 3), "three": scale(1)}
    with Server(folder_of(tmp_path_factory.mktemp("rollout"), **models)) as server:
        yield server


def stage(console, model):
    console.page.get_by_label("Model file").set_input_files(upload("new.onnx", model))
    console.confirm("Stage")


def cells(console, table, name):
    row = console.role("table", table).get_by_role("row")
    return row.filter(has=console.role("rowheader", name)).get_by_role("cell")


def test_a_version_is_staged_compared_split_watched_promoted_and_rolled_back(server, visit):
    console = visit(server, viewport={"width": 360, "height": 700}).open("m", "rollout")

    stage(console, scale(3))
    console.confirm("Shadow version 2", "Start the shadow")
    console.reports("Version 2 is the shadow")
    assert output(server.predict("m", [[1, 4]])).tolist() == [[2, 8]]
    console.shows("1 request compared")
    expect(cells(console, "Shadow report", "y")).to_have_text(["100%", re.compile("1"), "4"])
    assert not console.is_wider_than_the_screen()

    console.role("slider", "Share").focus()
    console.page.keyboard.press("PageUp")
    expect(console.role("spinbutton", "% to version 2")).to_have_value("20")
    console.click("Set the split")
    console.shows("Version 2 stops being the shadow")
    console.answer("Set the split")
    console.reports("80% to version 1, 20% to version 2")
    assert server.info("m")["split"] == {"1": 80, "2": 20}

    for x in [[1]], [[2]], [[3]], [1]:
        server.predict("m", x, version="2")
    figures = ["4", "25%", re.compile(r"\d m?s"), re.compile(r"≤ [\d.]+ m?s")]
    expect(cells(console, "Traffic by version", "2")).to_have_text(figures)
    expect(cells(console, "Traffic by version", "1").nth(1)).not_to_contain_text("25%")
    console.shows("Version 2: 1 shape_mismatch")

    console.confirm("Promote version 2", "Promote")
    console.reports("Version 2 is serving")
    assert output(server.predict("m", [[1]])) == 3
    console.confirm("Roll back to version 1", "Roll back")
    console.reports("Version 1 is serving")
    assert (output(server.predict("m", [[1]])), server.info("m")["staged"]) == (2, ["2"])


def test_one_versions_share_leaves_the_others_and_the_shadow_alone(server, visit):
    for factor in 2, 3, 4:
        server.upload("three", scale(factor), stage=True)
    server.put("/models/three/traffic", json={"split": {"1": 70, "2": 30}, "shadow": "4"})
    console = visit(server).open("three", "rollout")

    def traffic():
        return [server.info("three").get(key) for key in ("split", "shadow")]

    console.page.get_by_label("Version on trial").select_option("3")
    console.role("spinbutton", "% to version 3").fill("80")
    console.click("Set the split")
    console.reports("that is more than 100%")
    console.role("spinbutton", "% to version 3").fill("0.1")
    console.confirm("Set the split")
    console.reports("0.1% to version 3")
    assert traffic() == [{"1": 69.9, "2": 30, "3": 0.1}, "4"]
    console.confirm("End the split")
    console.reports("100% to version 1")
    assert traffic() == [None, "4"]
    console.confirm("Stop the shadow")
    console.reports("The shadow has ended")
    assert traffic() == [None, None]


def test_a_breaking_version_is_staged_and_promoted_only_when_that_is_confirmed(server, visit):
    console = visit(server, [409]).open("wide", "rollout")

    stage(console, dense(4, 5))
    console.shows("output 'y' has the shape [N, 5]")
    console.answer("Cancel")
    console.reports("409 breaking_change")
    console.confirm("Stage")
    console.answer("Go on anyway")
    console.reports("Staged version 2")
    console.confirm("Shadow version 2", "Start the shadow")
    console.reports("Version 2 is the shadow")
    server.predict("wide", [[1, 2, 3, 4]])
    console.shows("Not all of y was compared")
    expect(cells(console, "Shadow report", "y")).not_to_contain_text(["0"])
    assert server.info("wide")["version"] == "1"

    console.confirm("Promote version 2", "Promote")
    console.answer("Go on anyway")
    console.reports("Version 2 is serving")
