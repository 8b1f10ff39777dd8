"""A change is made only as it was confirmed, and its outcome is always told."""

import pytest
from playwright.sync_api import expect

from tests.support.console import upload
from tests.support.graphs import dense, floats, scale
from tests.support.server import Server, eventually, folder_of, npz

pytestmark = pytest.mark.browser

STALE = "changed after you were asked"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(folder_of(tmp_path_factory.mktemp("asked"), m=scale(2), other=dense())) as server:
        yield server


def with_versions(server, id, count):
    for factor in range(count):
        server.upload(id, scale(factor)).raise_for_status()


def choose_model(console, content):
    console.page.get_by_label("Model file").last.set_input_files(upload("new.onnx", content))


def test_a_rollback_does_not_delete_a_model_whose_earlier_version_has_gone(server, visit):
    with_versions(server, "pair", 2)
    console = visit(server, [412]).open("pair", "versions")

    console.click("Delete and roll back")
    console.shows("from version 2 to 1")
    server.delete("/models/pair/versions/1")
    console.answer("Delete and roll back")

    console.reports(STALE)
    assert server.info("pair")["versions"] == ["2"]


def test_a_question_is_about_the_model_as_it_is_and_not_as_the_page_has_it(server, visit):
    with_versions(server, "behind", 2)
    listed = server.get("/models").json()
    console = visit(server)
    console.page.route("**/models", lambda route: route.fulfill(json=listed))
    console.open("behind", "versions")

    server.delete("/models/behind/versions/2")
    console.click("Delete")

    console.reports("Version 1 has become the default")
    assert server.info("behind")["versions"] == ["1"]


def test_every_change_is_asked_about_and_refused_once_the_model_has_changed(server, visit):
    with_versions(server, "busy", 2)
    server.upload("busy", scale(3), stage=True)
    server.upload("busy", scale(4), stage=True)
    console = visit(server, [412])
    changes = [
        ("shapes", "Apply resize", "Resize"),
        ("shapes", "Reset", "Reset"),
        ("versions", "Upload", "Upload"),
        ("versions", "Restore versions", "Restore"),
        ("versions", "Unload", "Unload"),
        ("versions", "Delete model", "Delete model"),
        ("training", "Start training", "Start training"),
        ("rollout", "Stage", "Stage"),
        ("rollout", "Stop the shadow", "Stop the shadow"),
        ("rollout", "Set the split", "Set the split"),
        ("rollout", "End the split", "End the split"),
        ("rollout", "Promote version 4", "Promote"),
        ("rollout", "Delete version 4", "Delete"),
        ("rollout", "Roll back to version 1", "Roll back"),
    ]

    def move(share):
        traffic = {"split": {"2": 100 - share, "3": share}, "shadow": "4"}
        server.put("/models/busy/traffic", json=traffic).raise_for_status()
        return server.get("/models/busy").headers["etag"]

    move(50)
    console.open("busy", "shapes").role("textbox", "N").fill("4")
    for share, (tab, name, answer) in enumerate(changes, 1):
        for file in console.open("busy", tab).page.locator("input[type=file]").all():
            file.set_input_files(upload("new", scale(9)))
        console.click(name)
        expect(console.page.get_by_role("dialog")).to_be_visible()
        etag = move(share)
        console.answer(answer)

        console.reports(STALE)
        assert server.get("/models/busy").headers["etag"] == etag, name
        console.click("Dismiss")


def test_a_proxy_that_drops_the_etag_does_not_let_a_stale_change_through(server, visit):
    with_versions(server, "proxied", 2)
    console = visit(server).open("proxied", "versions")
    console.page.route("**/proxied", lambda route: route.fulfill(json=server.info("proxied")))

    console.click("Delete and roll back")
    console.shows("from version 2 to 1")
    server.delete("/models/proxied/versions/1")
    console.answer("Delete and roll back")

    console.reports(STALE)
    assert server.info("proxied")["versions"] == ["2"]


def test_going_back_withdraws_a_question(server, visit):
    console = visit(server).open("other").open("m", "versions")

    console.click("Unload")
    expect(console.page.get_by_role("dialog")).to_be_visible()
    console.page.go_back()

    expect(console.page.get_by_role("dialog")).to_have_count(0)
    console.reports("nothing was sent")
    assert server.info("m")["state"] == "ready"


def test_changes_made_during_a_slow_upload_all_have_an_outcome(server, visit):
    with_versions(server, "slow", 1)
    console = visit(server, [412]).open("slow", "versions")
    release = console.hold("**/models/slow", "PUT")
    choose_model(console, scale(5))
    console.confirm("Upload")
    console.reports("Sending new.onnx")

    console.confirm("Unload")
    console.reports("The model is unloaded")
    console.click("Add model")
    choose_model(console, scale(6))
    console.answer("Upload")
    console.reports("Uploaded new as version 1")
    expect(console.page.get_by_role("heading", level=1)).to_have_text("new")
    release()

    console.reports(f"slow {STALE}")
    assert (server.info("slow")["state"], server.info("slow")["versions"]) == ("unloaded", ["1"])


def test_a_change_whose_reply_is_lost_is_not_called_undone(server, visit):
    with_versions(server, "lost", 1)
    console = visit(server, ["net"]).open("lost", "versions")
    console.page.route("**/unload", lambda route: route.abort())

    console.confirm("Unload")

    console.reports("may have been made all the same")


def test_a_job_that_ends_before_it_is_stopped_is_said_to_have_published(server, visit):
    x = floats(64, 4)
    data = npz(x=x, label=x[:, :3].argmax(axis=1))
    place = server.post("/models/other/train?allow_worse=true", content=data).headers["location"]
    eventually(lambda: server.get(place).json()["state"] == "succeeded", 60)
    running = {"jobs": [server.get(place).json() | {"state": "running", "version": None}]}
    told = "The job ended before it could be stopped. It published version 2."
    console = visit(server)
    console.page.route("**/train", lambda route: route.fulfill(json=running))

    console.open("other", "training").confirm("Cancel job", "Stop the job")
    console.reports(told)
    console.click("Dismiss")

    console.click("Cancel job")
    expect(console.page.get_by_role("dialog")).to_be_visible()
    console.page.unroute("**/train")
    console.reports(told)
    expect(console.page.get_by_role("dialog")).to_have_count(0)
