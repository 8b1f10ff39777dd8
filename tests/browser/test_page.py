"""The console as a whole: keys, the keyboard, screens, plots, and servers that come and go."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.console import upload
from tests.support.graphs import DIGITS, dense, scale
from tests.support.server import Server, folder_of

pytestmark = pytest.mark.browser

LONG_ID = "long" * 25
AGED = re.compile(r"requests/s, \d+ s ago")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"digits": DIGITS.read_bytes(), "broken": b"not a model", LONG_ID: dense()}
    models |= {f"many-{number:02}": scale(number) for number in range(40)}
    with Server(folder_of(tmp_path_factory.mktemp("page"), **models)) as server:
        yield server


@contextmanager
def behind_a_prefix(server, prefix):
    """The URL of a proxy that takes the prefix off, and tells the server nothing of it."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path, headers = self.path.removeprefix(prefix), dict(self.headers)
            reply = server.request(self.command, path, content=body, headers=headers)
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


def test_the_console_and_the_api_docs_work_offline_behind_a_prefix(serve, visit):
    with behind_a_prefix(serve(DIGITS), "/team/ml") as root:
        console = visit(root)

        console.page.goto(f"{root}/")

        expect(console.run()).to_contain_text("scores")
        assert console.page.url == f"{root}/ui#model=digits"
        console.role("link", "API docs").click()
        console.page.get_by_role("button", name="/models/digits/predict").first.click()
        console.click("Execute")
        expect(console.page.locator(".live-responses-table")).to_contain_text('"scores"')


def test_models_are_listed_filtered_and_explained(server, visit):
    console = visit(server).open("digits")
    info = server.info("digits")

    expect(console.role("navigation", "Models").get_by_role("link")).to_have_count(43)
    expect(console.role("table", "Inputs")).to_contain_text("float32[batch, 64]")
    tags = ["version 1", *(info[key] for key in ("device", "provider") if key in info)]
    expect(console.page.locator(".tag")).to_have_text(tags)
    verdict = f"On. {info['batching']['reason']}"
    expect(console.role("region", "Signature")).to_contain_text(verdict, ignore_case=True)
    console.role("searchbox", "Filter the models").fill("BRO")
    console.role("navigation", "Models").get_by_role("link").click()
    reason = server.info("broken")["reason"]
    expect(console.page.locator(".bad")).to_contain_text(reason, ignore_case=True)
    expect(console.role("button", "Retry the load")).to_be_visible()
    console.page.go_back()
    expect(console.page.get_by_role("heading", level=1)).to_have_text("digits")
    console.role("searchbox", "Filter the models").clear()
    expect(console.open("many-39").role("link", "many-39 ready")).to_be_in_viewport()
    console.page.goto(f"{console.root}/ui#model=gone%")
    console.shows("There is no model “gone%”")


def test_traffic_is_plotted_and_polling_disturbs_no_edit(server, visit):
    console = visit(server, [400]).open("many-07")
    editor = console.role("textbox", "Request")
    expect(console.role("figure", "Throughput")).to_contain_text("0 requests/s")
    editor.fill("half written")

    for _ in range(5):
        server.predict("many-07", {"x": {"shape": [6, 1], "fill": 1}})
        server.predict("many-08", {"x": {"shape": [9, 1], "fill": 1}})
    server.predict("many-07", "wrong")

    expect(console.role("figure", "Batch size")).to_contain_text("6 rows/run")
    expect(console.role("figure", "Throughput")).to_contain_text("errors/s")
    expect(console.role("figure", "Latency")).to_contain_text(
        re.compile(r"\d m?s mean.*\d m?s p95")
    )
    expect(editor).to_have_value("half written")
    expect(editor).to_be_focused()


def test_the_time_that_a_page_was_hidden_is_a_gap_in_its_plots(server, visit):
    console = visit(server)
    console.page.clock.install()
    line = console.open("many-09").role("figure", "Throughput").locator(".line.first")
    hide = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    expect(line).to_have_attribute("d", re.compile("M"))

    console.page.evaluate(hide, True)
    console.page.clock.fast_forward(15_000)
    console.page.evaluate(hide, False)

    expect(line).to_have_attribute("d", re.compile("M.*M"))


def test_a_model_with_no_signature_or_device_has_the_tabs_that_fit_it(server, visit):
    bare = [{"id": "bare", "state": "ready"}]
    bare += [server.info("digits") | {"id": "empty", "inputs": [], "outputs": [], "device": None}]
    console = visit(server, [404])
    console.page.route("**/models", lambda route: route.fulfill(json={"models": bare}))

    for id, tabs in (
        ("bare", ["Predict", "Versions"]),
        ("empty", ["Predict", "Rollout", "Versions"]),
    ):
        expect(console.open(id).page.get_by_role("tab")).to_have_text(tabs)
        expect(console.role("button", "Run")).to_be_visible()
        for tab in tabs:
            console.open(id, tab.lower())
            expect(console.page.locator("main")).not_to_contain_text(re.compile("undefined|null"))


def test_the_keyboard_is_enough(server, visit):
    console = visit(server).open("many-01")
    keyboard = console.page.keyboard

    tab_to = console.tab_to

    tab_to(console.role("link", "many-01 ready"))
    for key in ("Home", "ArrowDown", "Enter"):
        keyboard.press(key)
    expect(console.role("textbox", "Request")).to_have_value(re.compile(r"(0\.5, ){63}"))
    expect(console.role("link", "digits ready")).to_be_focused()
    tab_to(console.role("textbox", "Request"))
    keyboard.press("Control+Enter")
    expect(console.role("region", "scores")).to_be_visible()
    for key in ("Shift+Tab", "ArrowRight", "ArrowRight"):
        keyboard.press(key)
    expect(console.role("tab", "Shapes")).to_be_focused()
    tab_to(console.role("textbox", "batch"))
    keyboard.type("12")
    expect(console.role("table", "Predicted outputs")).to_contain_text("12, 10]")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_tab_fits_a_phone_in_either_scheme(server, visit, scheme):
    console = visit(server, viewport={"width": 320, "height": 640}, color_scheme=scheme)

    expect(console.open(LONG_ID).run().locator(".bars")).to_be_visible()

    for tab in ("predict", "table", "shapes", "rollout", "versions", "training"):
        assert not console.open(LONG_ID, tab).is_wider_than_the_screen(), tab
    background = console.page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.search(r"\d+", background)[0]) < 128) == (scheme == "dark")


def test_each_key_is_asked_for_when_needed_and_stored_nowhere(serve, visit, tmp_path):
    server = serve(folder_of(tmp_path, m=scale(2)), "--api-key=reader-1", "--admin-key=clé-2")
    console = visit(server, [401, 403])
    page, methods = console.page, []
    page.on("request", lambda request: methods.append(request.method))

    def enter(label, key):
        page.get_by_label(label, exact=True).fill(key)
        console.answer("Continue")

    page.goto(f"{console.root}/ui")
    console.answer("Cancel")
    console.click("Enter the API key")
    enter("API key", "guess")
    console.shows("The API key is wrong")
    enter("API key", "reader-1")
    expect(console.run()).to_contain_text("float32")

    console.role("tab", "Training").click()
    expect(console.role("button", "Enter the admin key")).to_be_visible()
    console.role("tab", "Versions").click()
    page.get_by_label("Model file").set_input_files(upload("m.onnx", scale(3)))
    console.click("Upload")
    console.answer("Upload")
    console.shows("needs the admin key, not the API key")
    enter("Admin key", "clé-2")
    console.shows("Uploaded m as version 2")
    console.role("tab", "Training").click()
    console.shows("no training jobs")

    assert methods.count("PUT") == 1  # the file was sent once
    console.role("tab", "Predict").click()
    for language in ("curl", "Python"):
        console.click(f"Copy as {language}")
        expect(page.get_by_label("Code")).to_contain_text("SHAPESERVE_API_KEY")
        expect(page.get_by_label("Code")).not_to_contain_text(re.compile("reader-1|clé-2"))
    assert [url for url in [*console.urls, page.url] if re.search("reader-1|cl.+-2", url)] == []
    assert page.evaluate("[localStorage.length, sessionStorage.length, document.cookie]") == [
        0,
        0,
        "",
    ]
    console.click("Forget keys")
    expect(console.role("dialog", "API key needed")).to_be_visible()


def test_a_server_that_goes_away_is_reported_and_found_again(serve, visit, tmp_path):
    with Server(folder_of(tmp_path, m=scale(2))) as first:
        first.upload("m", scale(3))
        console = visit(first, ["net"]).open("m")
        expect(console.run('{"inputs": [[7]]}').locator("pre")).to_have_text("[[21]]")
        expect(console.role("figure", "Throughput")).to_contain_text(re.compile(r"\d requests/s"))

    expect(console.page.get_by_role("status")).to_have_text("Offline")
    expect(console.run()).to_contain_text("The server is not answering")
    console.shows("This page is as of")
    expect(console.role("figure", "Throughput")).to_contain_text(AGED)

    second = serve(folder_of(tmp_path, m=scale(50)), "--port", first.port)
    expect(console.page.get_by_role("status")).to_have_text("Connected")
    [notice] = second.info("m")["notices"]
    expect(console.page.locator(".message.warning")).to_have_text(notice, ignore_case=True)
    expect(console.run().locator("pre")).to_have_text("[[350]]")


def test_a_model_that_is_only_available_loads_when_it_is_opened(serve, visit, tmp_path):
    server = serve(folder_of(tmp_path, digits=DIGITS.read_bytes(), z=scale(2)), "--load=on-demand")
    console = visit(root := str(server.base_url).rstrip("/"))

    console.page.goto(f"{root}/ui#model=digits")

    expect(console.run()).to_contain_text("scores")
    assert [server.info(id)["state"] for id in ("digits", "z")] == ["ready", "available"]
