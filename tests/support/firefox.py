"""Debian's Firefox, with its own calls to the network turned off.

Playwright needs commands that a stock Firefox lacks, so this speaks WebDriver BiDi itself.
"""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

from websockets.sync.client import connect

from tests.support.console import REPORT_VIOLATIONS
from tests.support.server import eventually

PATIENCE_SECONDS = 60
TAB, ENTER, ESCAPE, CONTROL, DOWN, RIGHT = (
    "\ue004",
    "\ue006",
    "\ue00c",
    "\ue009",
    "\ue015",
    "\ue014",
)

_OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto app.update.enabled
    browser.crashReports.unsubmittedCheck.enabled browser.discovery.enabled
    browser.newtabpage.enabled browser.newtabpage.activity-stream.telemetry
    browser.region.update.enabled browser.safebrowsing.blockedURIs.enabled
    browser.safebrowsing.downloads.enabled browser.safebrowsing.malware.enabled
    browser.safebrowsing.phishing.enabled browser.search.suggest.enabled browser.search.update
    browser.topsites.contile.enabled datareporting.healthreport.uploadEnabled
    datareporting.policy.dataSubmissionEnabled datareporting.usage.uploadEnabled
    dom.push.connection.enabled extensions.blocklist.enabled extensions.getAddons.cache.enabled
    extensions.systemAddon.update.enabled extensions.update.enabled media.gmp-manager.updateEnabled
    messaging-system.rsexperimentloader.enabled network.captive-portal-service.enabled
    network.connectivity-service.enabled network.prefetch-next toolkit.telemetry.archive.enabled
    toolkit.telemetry.enabled toolkit.telemetry.unified
"""
PREFERENCES = dict.fromkeys(_OFF.split(), False) | {
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "network.dns.disabled": True,  # the tests need no names, so whatever is left finds no host
    "network.dns.disablePrefetch": True,
    "network.http.speculative-parallel-limit": 0,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "telemetry.fog.test.localhost_port": -1,
}
# A release build takes another server for its remote settings only with the second of these.
ENVIRONMENT = {"MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}


@contextmanager
def firefox(profile):
    """Its one page. `profile` is an empty folder."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "firefox is not on PATH; on Debian, apt-get install firefox-esr"
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    flags = ["--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    environment = {**os.environ, **ENVIRONMENT, "HOME": str(profile)}
    with (
        (profile / "log").open("w") as log,
        subprocess.Popen([program, *flags], env=environment, stdout=log, stderr=log) as process,
    ):

        def port():
            assert process.poll() is None, (profile / "log").read_text()
            with suppress(OSError, ValueError):
                return json.loads((profile / "WebDriverBiDiServer.json").read_text())["ws_port"]

        try:
            url = f"ws://127.0.0.1:{eventually(port, PATIENCE_SECONDS)}/session"
            with connect(url, proxy=None, max_size=None, ping_interval=None) as socket:
                yield Page(socket)
        finally:
            process.kill()


class Page:
    """`faults` holds the errors that the page logged, and `urls` what it asked for."""

    def __init__(self, socket):
        self._socket, self._ids = socket, itertools.count(1)
        self.faults, self.urls = [], []
        self.send("session.new", capabilities={})
        self._context = self.send("browsingContext.create", type="tab")["context"]
        here, events = [self._context], ["log.entryAdded", "network.beforeRequestSent"]
        self.send("session.subscribe", events=events, contexts=here)
        report = f"() => {{ {REPORT_VIOLATIONS} }}"
        self.send("script.addPreloadScript", functionDeclaration=report, contexts=here)

    def send(self, method, **params):
        id = next(self._ids)
        self._socket.send(json.dumps({"id": id, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE_SECONDS))).get("id") != id:
            event = message["params"]
            if "request" in event:
                self.urls.append(event["request"]["url"])
            elif event["level"] == "error":
                self.faults.append(event["text"])
        assert message["type"] == "success", message
        return message["result"]

    def do(self, method, **params):
        return self.send(method, context=self._context, **params)

    def open(self, url, width, height):
        self.do("browsingContext.setViewport", viewport={"width": width, "height": height})
        for each in "about:blank", url:  # a new fragment alone would keep the old page
            self.do("browsingContext.navigate", url=each, wait="complete")

    def evaluate(self, expression):
        """A number, a string or a boolean."""
        return self._evaluate(expression).get("value")

    def _evaluate(self, expression):
        target = {"context": self._context}
        reply = self.send(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return reply["result"]

    def text(self, selector="body"):
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")

    def shows(self, text, selector="body"):
        with suppress(AssertionError):
            eventually(lambda: text in self.text(selector))
        assert text in self.text(selector)

    def find(self, role, name):
        """Waits for it, and goes by what Firefox tells a screen reader."""
        locator = {"type": "accessibility", "value": {"role": role, "name": name}}
        nodes = eventually(lambda: self.do("browsingContext.locateNodes", locator=locator)["nodes"])
        return {"sharedId": nodes[-1]["sharedId"]}  # a dialog comes last

    def tap(self, role, name):
        node = self.find(role, name)
        self._call("(node) => node.scrollIntoView({ block: 'center' })", node)
        move = {"type": "pointerMove", "x": 0, "y": 0}
        move["origin"] = {"type": "element", "element": node}
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act({"type": "pointer", "id": "mouse", "actions": [move, *presses]})

    def press(self, *chords):
        """The keys of one chord are held down together."""
        actions = [
            {"type": kind, "value": key}
            for chord in chords
            for kind, keys in (("keyDown", chord), ("keyUp", reversed(chord)))
            for key in keys
        ]
        self._act({"type": "key", "id": "keyboard", "actions": actions})

    def tab_to(self, role, name, most=30):
        node = self.find(role, name)
        for _ in range(most):
            if self._call("(node) => node === document.activeElement", node):
                return
            self.press(TAB)
        raise AssertionError(f"Tab does not reach the {role} {name!r}")

    def choose_file(self, path):
        """For the file field that has the focus. The system's own dialog cannot be driven."""
        field = self._evaluate("document.activeElement")
        self.do("input.setFiles", element={"sharedId": field["sharedId"]}, files=[str(path)])

    def is_wider_than_the_screen(self):
        return self.evaluate("document.documentElement.scrollWidth > innerWidth")

    def _act(self, source):
        self.do("input.performActions", actions=[source])

    def _call(self, function, node):
        call = {"functionDeclaration": function, "arguments": [node], "awaitPromise": False}
        reply = self.send("script.callFunction", target={"context": self._context}, **call)
        return reply["result"].get("value")
