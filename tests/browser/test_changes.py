"""Resizing, uploading, rolling back and training in the console."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console import upload
from tests.support.graphs import ADD, STATIC_CNN, dense, floats, identity, scale
from tests.support.server import Server, folder_of, npz, output
from tests.support.triton import model_folder

pytestmark = pytest.mark.browser

X = floats(200, 4)
DATA = upload("data.npz", npz(x=X, label=X[:, :3].argmax(axis=1)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"add": ADD, "cnn": STATIC_CNN, "any": identity(shape="[]"), "scale": scale(2)}
    models |= {"learner": dense(), "slow learner": dense(), "paused": dense()}
    with Server(folder_of(tmp_path_factory.mktemp("changes"), **models)) as server:
        yield server


def dim(console, tensor, name):
    return console.role("group", tensor).get_by_label(name)


def test_dims_are_previewed_then_applied_then_reset(server, visit):
    before = server.info("add")
    console = visit(server).open("add", "shapes")

    dim(console, "a", "N").fill("1..32")
    dim(console, "a", "W").fill("5")

    expect(console.role("table", "Predicted outputs")).to_contain_text(re.compile(r"1\.\.32, .*5]"))
    assert server.info("add") == before
    console.click("Apply resize")
    console.shows("Resized.")
    specs = [(spec["shape"], spec["shape_range"]) for spec in server.info("add")["inputs"]]
    assert specs == [([-1, 5], [[1, 32]])] * 2
    expect(dim(console, "b", "N")).to_have_value("1..32")
    expect(console.role("table", "Outputs")).to_contain_text("1..32")
    console.click("Reset")
    expect(dim(console, "b", "N")).to_have_value("-1")
    assert server.info("add") == before


def test_dims_that_cannot_work_are_explained(server, visit):
    console = visit(server, [400]).open("cnn", "shapes")

    dim(console, "x", "axis 2").fill("eight")
    console.shows("'eight' is not a dim")
    dim(console, "x", "axis 2").fill("9")
    console.shows("'flatten'")
    dim(console, "x", "axis 2").fill("8")
    dim(console, "x", "axis 0").fill("-1")
    dim(console, "x", "axis 0").press("Enter")

    console.shows("Resized, repaired")


def test_the_example_follows_a_resize_of_an_input_of_any_rank(server, visit):
    console = visit(server).open("any")
    expect(console.role("textbox", "Request")).to_have_value(re.compile("0.5"))

    console.role("tab", "Shapes").click()
    dim(console, "x", "dims").fill("100, 7")
    console.click("Apply resize")
    console.shows("Resized.")
    console.role("tab", "Predict").click()

    expect(console.role("textbox", "Request")).to_have_value(re.compile(r"\[100, 7]"))


def test_an_upload_and_its_rollback_happen_only_when_confirmed(server, visit):
    def factor():
        return output(server.predict("scale", [[1]])).item()

    console = visit(server, [400]).open("scale", "versions")
    file = console.page.get_by_label("Model file")

    file.set_input_files(upload("bad.onnx", b"not a model"))
    console.click("Upload")
    console.answer("Upload")
    console.shows("400 invalid_model")
    file.set_input_files(upload("three.onnx", scale(3)))
    console.click("Upload")
    console.answer("Cancel")
    assert factor() == 2
    console.click("Upload")
    console.answer("Upload")
    console.shows("Uploaded scale as version 2")
    assert factor() == 3

    console.role("tab", "Predict").click()
    console.role("combobox", "Version").select_option("1")
    expect(console.run('{"inputs": [[7]]}').locator("pre")).to_have_text("[[14]]")

    console.role("tab", "Versions").click()
    console.click("Roll back")
    console.page.keyboard.press("Enter")  # on Cancel, which has the focus
    expect(console.page.get_by_role("dialog")).to_have_count(0)
    assert factor() == 3
    console.click("Roll back")
    console.answer("Roll back")
    console.shows("Version 1 is serving")
    assert factor() == 2


def test_a_breaking_version_is_staged_and_promoted_only_when_that_is_confirmed(server, visit):
    server.upload("staged", dense(4, 3))
    console = visit(server, [409]).open("staged", "versions")

    console.page.get_by_label("Model file").set_input_files(upload("wide.onnx", dense(4, 5)))
    console.page.get_by_label("Stage it").check()
    console.click("Upload")
    console.shows("output 'y' has the shape [N, 5]")
    console.answer("Cancel")
    console.shows("409 breaking_change")
    console.click("Upload")
    console.answer("Go on anyway")
    console.shows("Staged version 2")
    assert server.info("staged")["version"] == "1"

    console.click("Promote")
    console.answer("Promote")
    console.answer("Go on anyway")
    console.shows("Version 2 is serving")


def test_a_rollback_reaches_a_version_that_a_version_policy_hides(serve, visit, tmp_path):
    model_folder(tmp_path / "m", "", {"1/model.onnx": scale(1), "2/model.onnx": scale(2)})
    server = serve(tmp_path)
    console = visit(server).open("m", "versions")

    console.click("Roll back")
    console.shows("from version 2 to 1")
    console.answer("Roll back")

    console.shows("Version 1 is serving")
    assert output(server.predict("m", [[1]])) == 1
    expect(console.role("button", "Roll back")).to_have_count(0)


def test_a_model_is_unloaded_and_loaded(server, visit):
    console = visit(server).open("paused", "versions")

    console.click("Unload")
    console.answer("Unload")

    expect(console.role("link", "paused unloaded")).to_be_visible()
    console.click("Load")
    console.shows("Version 1 is serving")
    assert server.info("paused")["state"] == "ready"


def test_an_empty_server_gains_a_model_and_loses_it(serve, visit, tmp_path):
    server = serve(tmp_path)
    console = visit(server)
    console.page.goto(f"{console.root}/ui")
    console.shows("No models yet")

    console.click("Add model")
    console.page.get_by_label("Model file").set_input_files(upload("first.onnx", scale(5)))
    console.answer("Upload")

    expect(console.run().locator("tr").first).to_contain_text("2.5")
    console.role("tab", "Versions").click()
    console.click("Delete model")
    console.answer("Delete model")
    console.shows("No models yet")
    assert server.get("/models").json() == {"models": []}


def test_a_jobs_loss_is_plotted_for_each_epoch(server, visit):
    console = visit(server).open("learner", "training")
    console.shows("no training jobs")

    console.page.get_by_label("Data").set_input_files(DATA)
    console.page.get_by_label("Optimiser").select_option("adam")
    console.page.get_by_label("Learning rate").fill("0.1")
    console.page.get_by_label("Epochs").fill("4")
    console.click("Start training")

    console.shows("Published version 2")
    [job] = server.get("/models/learner/train").json()["jobs"]
    losses = [epoch["loss"] for epoch in job["history"]]
    chart = console.role("figure", "Loss")
    top = float(chart.locator(".y-ticks span").first.inner_text())
    drawn = re.findall(r"[ML][\d.]+ ([\d.]+)", chart.locator(".line.first").get_attribute("d"))
    assert len(losses) == 4
    assert [top * (1 - float(y) / 100) for y in drawn] == pytest.approx(losses, abs=top / 1000)


def test_a_job_that_was_started_elsewhere_is_shown_and_stopped(server, visit):
    console = visit(server).open("slow learner", "training")
    endless = {"epochs": 100_000, "batch_size": 1}
    started = server.post("/models/slow learner/train", content=DATA["buffer"], params=endless)

    console.click("Cancel job")
    console.answer("Stop the job")

    expect(console.role("region", "Jobs")).to_contain_text("cancelled")
    assert server.get(started.headers["location"]).json()["state"] == "cancelled"
