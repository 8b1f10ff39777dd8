"""A browser page on the console, which notes everything that must never happen there."""

import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.server import eventually

PATIENCE_MS = 60_000
# Chromium logs each refusal and each lost connection, whether or not the page deals with it.
_FAILED_LOAD = re.compile(r"Failed to load resource: (?:.* status of (\d+)|(net)::)")
REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
    console.error(`${event.violatedDirective} blocked ${event.blockedURI}`))"""

expect.set_options(timeout=PATIENCE_MS)


class Console:
    def __init__(self, page, root, expected):
        """`expected` holds the statuses that the test provokes, and "net" for a lost server."""
        self.page, self.root, self.faults, self.urls = page, root, [], []
        self._expected = set(map(str, expected))
        page.set_default_timeout(PATIENCE_MS)
        page.add_init_script(REPORT_VIOLATIONS)
        page.on("console", self._logged)
        page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))
        page.on("request", lambda request: self.urls.append(request.url))
        page.route(re.compile(f"^(?!{re.escape(root)}/|blob:|data:)"), self._stop)

    def _logged(self, message):
        failed = _FAILED_LOAD.match(message.text)
        if message.type == "error" and not (failed and self._expected & set(failed.groups())):
            self.faults.append(f"{message.text} at {message.location['url']}")

    def _stop(self, route):
        self.faults.append(f"a request for {route.request.url}")
        route.abort()

    def open(self, model, tab="predict"):
        self.page.goto(f"{self.root}/ui#{urlencode({'model': model, 'tab': tab})}")
        expect(self.page.get_by_role("heading", level=1)).to_have_text(model)
        expect(self.role("tab", tab.title())).to_have_attribute("aria-selected", "true")
        return self

    def role(self, role, name):
        return self.page.get_by_role(role, name=name, exact=True)

    def click(self, name):
        self.role("button", name).click()

    def answer(self, name):
        """Press a button of the dialog that is open."""
        self.page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()

    def confirm(self, name, answer=None):
        """Press a button, and accept the question that it asks."""
        self.click(name)
        self.answer(answer or name)

    def reports(self, text):
        """The outcome of a change."""
        expect(self.role("region", "Changes")).to_contain_text(text, use_inner_text=True)

    def hold(self, pattern, method):
        """Keeps the next such request from the server, until the function given back is called."""
        held = []

        def keep(route):
            if held or route.request.method != method:
                route.fallback()
            else:
                held.append(route)

        def release():
            eventually(lambda: self.page.wait_for_timeout(1) or held)  # routes run only in a call
            held[0].fallback()

        self.page.route(pattern, keep)
        return release

    def tab_to(self, target, most=12):
        for _ in range(most):
            self.page.keyboard.press("Tab")
            if target.evaluate("(node) => node === document.activeElement"):
                return
        raise AssertionError(f"Tab does not reach {target}")

    def download(self):
        with self.page.expect_download() as saving:
            self.click("Download")
        return saving.value

    def shows(self, text):
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def choose_file(self, name, content, media_type=""):
        with self.page.expect_file_chooser() as chooser:
            self.click("Choose a file")
        chooser.value.set_files(upload(name, content, media_type))

    def run(self, body=None):
        """Send this text, or else the example, and return the place of the reply."""
        editor = self.role("textbox", "Request")
        expect(editor).not_to_have_value("")
        if body is not None:
            editor.fill(body)
        self.click("Run")
        return self.role("region", "Reply")

    def is_wider_than_the_screen(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")


def numbers(cells):
    """What they show, whether or not it is marked as rounded."""
    return [float(text.removeprefix("≈")) for text in cells.all_inner_texts()]


def upload(name, content, media_type=""):
    return {"name": name, "mimeType": media_type, "buffer": content}


@contextmanager
def breaking_off(server):
    """The URL of a proxy that loses the connection after a stream's first event."""

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            reply = server.get(self.path)
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers["content-type"])
            self.send_header("content-length", len(reply.content))
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(reply.content)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            self.wfile.write(b'd\r\ndata: "one"\n\n\r\n')
            time.sleep(0.5)  # a browser may drop what arrives together with the failure
            self.close_connection = True

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
