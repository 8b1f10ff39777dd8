"""Resizing, uploading, rolling back and training in the console."""

import io
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.console import upload
from tests.support.graphs import ADD, MEAN_OF_SIX, STATIC_CNN, dense, floats, graph, identity, scale
from tests.support.server import Server, folder_of, npz, output
from tests.support.triton import model_folder

pytestmark = pytest.mark.browser

X = floats(200, 4)
DATA = upload("data.npz", npz(x=X, label=X[:, :3].argmax(axis=1)))
TOKENS = graph(
    """(float[batch, S] ids, float[batch, T] mask) => (float[batch, U] y)
    { y = Concat <axis = 1> (ids, mask) }"""
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"add": ADD, "cnn": STATIC_CNN, "any": identity(shape="[]"), "scale": scale(2)}
    models |= {"learner": dense(), "slow learner": dense(), "paused": dense()}
    models |= {"tokens": TOKENS, "bounded": dense(), "folded": MEAN_OF_SIX, "own": scale(2)}
    folder = folder_of(tmp_path_factory.mktemp("changes"), **models)
    (folder / "bounded.toml").write_text("[inputs.x]\nshape = [-1, 4]\nshape_range = [[1, 8]]")
    with Server(folder) as server:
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
    console.confirm("Apply resize", "Resize")
    console.shows("Resized.")
    specs = [(spec["shape"], spec["shape_range"]) for spec in server.info("add")["inputs"]]
    assert specs == [([-1, 5], [[1, 32]])] * 2
    expect(dim(console, "b", "N")).to_have_value("1..32")
    expect(console.role("table", "Outputs")).to_contain_text("1..32")
    console.confirm("Reset")
    expect(dim(console, "b", "N")).to_have_value("-1")
    assert server.info("add") == before


def test_enter_only_previews_and_a_resize_to_nothing_is_pointed_out(server, visit):
    before = server.info("add")
    console = visit(server).open("add", "shapes")

    dim(console, "a", "N").fill("0")
    dim(console, "a", "N").press("Enter")

    expect(console.role("table", "Predicted outputs")).to_contain_text("[0, W]")
    expect(console.role("region", "Changes")).to_be_empty()
    console.click("Apply resize")
    console.shows("A dim of 0 lets only empty tensors through")
    console.answer("Cancel")
    assert server.info("add") == before


def test_dims_of_one_name_follow_each_other(server, visit):
    server.resize("tokens", {"ids": {"shape": [-1, -1], "shape_range": [[1, 8], [0, -1]]}})
    console = visit(server).open("tokens", "shapes")

    dim(console, "ids", "batch").fill("1..32")
    console.role("group", "mask").get_by_label("T", exact=True).fill("7")
    expect(dim(console, "mask", "batch")).to_have_value("1..32")
    console.confirm("Apply resize", "Resize")

    console.reports("Resized. It takes ids [batch=1..32, S], mask [batch=1..32, 7]")
    dim(console, "ids", "batch").fill("3")
    server.delete("/models/tokens/resize")
    console.shows("The model's shapes changed, and replaced your edits")

    server.resize("tokens", {"ids": [8, -1]})  # a pinned dim has no name to follow by
    dim(console, "ids", "axis 0").fill("1..32")
    console.role("group", "mask").get_by_label("T", exact=True).fill("7")
    console.confirm("Apply resize", "Resize")
    console.reports("Not quite as you asked. It takes ids [8, S]")


def test_a_reset_tells_the_shapes_that_the_settings_leave(server, visit):
    server.resize("bounded", {"x": [2, 4]})
    console = visit(server).open("bounded", "shapes")

    console.confirm("Reset")
    console.reports("Reset. It takes x [N=1..8, 4]")
    console.confirm("Reset")
    console.reports("Its shapes are as they were")


def test_a_refused_resize_offers_the_choice_that_it_needs(server, visit):
    console = visit(server, [400]).open("folded", "shapes")

    dim(console, "x", "axis 1").fill("9")
    console.confirm("Apply resize", "Resize")
    console.confirm("Force the resize", "Resize")

    console.reports("Resized. It takes x [1, 9, 3]")


def test_dims_that_cannot_work_are_explained(server, visit):
    console = visit(server, [400]).open("cnn", "shapes")

    dim(console, "x", "axis 2").fill("eight")
    console.shows("'eight' is not a dim")
    dim(console, "x", "axis 2").fill("9")
    console.shows("'flatten'")
    dim(console, "x", "axis 2").fill("8")
    dim(console, "x", "axis 0").fill("-1")
    console.confirm("Apply resize", "Resize")

    console.shows("Resized, repaired")


def test_the_example_follows_a_resize_of_an_input_of_any_rank(server, visit):
    console = visit(server).open("any")
    expect(console.role("textbox", "Request")).to_have_value(re.compile("0.5"))

    console.role("tab", "Shapes").click()
    dim(console, "x", "dims").fill("100, 7")
    console.confirm("Apply resize", "Resize")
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
    console.click("Delete and roll back")
    expect(console.role("button", "Cancel")).to_be_focused()
    console.page.keyboard.press("Enter")
    expect(console.page.get_by_role("dialog")).to_have_count(0)
    assert factor() == 3
    console.click("Delete and roll back")
    console.answer("Delete and roll back")
    console.shows("Version 1 is serving")
    assert factor() == 2


def test_a_rollback_reaches_a_version_that_a_version_policy_hides(serve, visit, tmp_path):
    model_folder(tmp_path / "m", "", {"1/model.onnx": scale(1), "2/model.onnx": scale(2)})
    server = serve(tmp_path)
    console = visit(server).open("m", "versions")

    console.click("Delete and roll back")
    console.shows("from version 2 to 1")
    console.answer("Delete and roll back")

    console.shows("Version 1 is serving")
    assert output(server.predict("m", [[1]])) == 1
    expect(console.role("button", "Delete and roll back")).to_have_count(0)


def test_a_deleted_version_of_the_served_folder_can_be_restored(server, visit):
    server.upload("own", scale(3))
    console = visit(server).open("own", "versions")

    console.confirm("Delete")
    console.reports("Deleted version 1")
    console.confirm("Restore versions", "Restore")

    console.reports("Restored version 1. Version 2 is serving")
    assert output(server.predict("own", [[1]], version="1")) == 2


def test_the_id_of_a_new_model_follows_its_file_and_is_checked_in_the_form(server, visit):
    console = visit(server).open("add")
    console.click("Add model")
    file, id = console.page.get_by_label("Model file"), console.role("textbox", "Id")

    file.set_input_files(upload("first.tar.gz", b""))
    expect(id).to_have_value("first")
    file.set_input_files(upload("my model (1).onnx", scale(4)))
    expect(id).to_have_value("my-model-1")
    for bad, objection in ("my model", "up to 128 letters"), ("ADD", "only by letter case"):
        id.fill(bad)
        console.answer("Upload")
        expect(console.page.get_by_role("dialog")).to_contain_text(objection)
    id.fill("mine")
    file.set_input_files(upload("other.onnx", scale(5)))
    console.answer("Upload")

    expect(console.page.get_by_role("heading", level=1)).to_have_text("mine")
    assert output(server.predict("mine", [[1]])) == 5


def test_a_model_is_unloaded_and_loaded(server, visit):
    console = visit(server).open("paused", "versions")

    console.click("Unload")
    console.answer("Unload")

    expect(console.role("link", "paused unloaded")).to_be_visible()
    console.confirm("Load")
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
    np.save(npy := io.BytesIO(), X)
    console.page.get_by_label("Data").set_input_files(upload("x.npy", npy.getvalue()))
    console.click("Start training")
    console.reports("x.npy is an .npy, which holds only one array")

    console.page.get_by_label("Data").set_input_files(DATA)
    console.page.get_by_label("Optimiser").select_option("adam")
    console.page.get_by_label("Learning rate").fill("0.1")
    console.page.get_by_label("Epochs").fill("4")
    console.confirm("Start training")

    console.shows("Published version 2, which is serving")
    [job] = server.get("/models/learner/train").json()["jobs"]
    losses = [epoch["loss"] for epoch in job["history"]]
    chart = console.role("figure", "Loss")
    top = float(chart.locator(".y-ticks span").first.inner_text())
    drawn = re.findall(r"[ML][\d.]+ ([\d.]+)", chart.locator(".line.first").get_attribute("d"))
    assert len(losses) == 4
    assert [top * (1 - float(y) / 100) for y in drawn] == pytest.approx(losses, abs=top / 1000)
    server.delete("/models/learner/versions/2")
    console.shows("version 2, which has since been rolled back")
    expect(console.role("region", "Jobs")).not_to_contain_text("Published")


def test_a_job_that_was_started_elsewhere_is_shown_and_stopped(server, visit):
    console = visit(server).open("slow learner", "training")
    endless = {"epochs": 100_000, "batch_size": 1}
    started = server.post("/models/slow learner/train", content=DATA["buffer"], params=endless)

    console.click("Cancel job")
    console.answer("Stop the job")

    expect(console.role("region", "Jobs")).to_contain_text("cancelled")
    assert server.get(started.headers["location"]).json()["state"] == "cancelled"
