"""Remake docs/console.png: `python -m scripts.screenshot_console`. It needs `chromium` on PATH.

It serves a copy of models/, and sends it some traffic for the plots.
"""

import io
import math
import os
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from tests.support.chromium import chromium
from tests.support.server import Server

ROOT = Path(__file__).resolve().parent.parent
TRAFFIC_SECONDS = 29  # just short of the plots' first span


@contextmanager
def traffic(server: Server):
    """Requests whose rate and rows rise and fall."""
    stop = threading.Event()

    def send() -> None:
        while not stop.wait(0.006 + 0.004 * math.sin(time.monotonic() / 3)):
            rows = round(9 + 6 * math.sin(time.monotonic() / 5))
            server.predict("digits", {"x": {"shape": [rows, 64], "fill": 1}}).raise_for_status()

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        models = shutil.copytree(
            ROOT / "models", Path(folder, "models"), ignore=shutil.ignore_patterns(".*")
        )
        with Server(models) as server, chromium() as browser, traffic(server):
            page = browser.new_page(viewport={"width": 1200, "height": 800}, device_scale_factor=2)
            page.goto(f"{server.base_url}/ui#model=digits")
            page.locator("input[type=file]").set_input_files(ROOT / "examples/digits.json")
            page.wait_for_timeout(TRAFFIC_SECONDS * 1000)
            page.get_by_role("button", name="Run").click()
            page.get_by_role("region", name="scores").wait_for()
            picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    # The page has few colours, so a palette makes the file a third of the size.
    palette = picture.convert("RGB").quantize(256, dither=Image.Dither.NONE)
    palette.save(ROOT / "docs/console.png", optimize=True)


if __name__ == "__main__":
    main()
