"""examples/ocr: a `handle` hook over PaddleOCR's detector and recogniser."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from shapeserve import Client
from tests.support.graphs import ROOT
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.photos import saved
from tests.support.server import Server, folder_of, refusal

pytestmark = pytest.mark.real

PREPARING, (STARTING, _), CALLING = steps(example("docs/pipelines.md", "$ python examples/ocr"))

# Each with its place and size, from the top down.
LINES = [
    ("Invoice 2048", (30, 20), 40),
    ("Bookkeeping", (420, 90), 28),
    ("Coffee and green apples", (60, 160), 24),
    ("Total due: 97.50", (330, 250), 32),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ocr):
    home = tmp_path_factory.mktemp("ocr")
    (home / "examples").symlink_to(ROOT / "examples")
    folder_of(home / "rapidocr", **ocr)
    check_step(*PREPARING, cwd=home)
    return home / "demo"


@pytest.fixture(scope="module")
def server(folder):
    command = STARTING.removesuffix("&").split()
    with Server(None, command=command, env=ACTIVATED, cwd=folder.parent) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def drawn(lines, size=(640, 320), paper="white", ink="black"):
    """The image, and the bounds of each line's ink."""
    image, boxes = Image.new("RGBA", size, paper), []
    for text, place, height in lines:
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(height)
        draw.text(place, text, ink, font)
        boxes.append(draw.textbbox(place, text, font))
    return saved(image, "PNG"), boxes


def texts(client, image):
    return [line["text"] for line in client.invoke("ocr", image)["lines"]]


@pytest.mark.parametrize("scale", [1, 3])  # the larger is shrunk for the detector
def test_each_line_is_read_with_its_place_from_the_top_down(client, scale):
    lines = [(text, (x * scale, y * scale), height * scale) for text, (x, y), height in LINES]
    image, boxes = drawn(lines, (640 * scale, 320 * scale))

    found = client.invoke("ocr", image)["lines"]

    assert [line["text"] for line in found] == [text for text, *_ in LINES]
    assert min(line["score"] for line in found) > 0.9
    np.testing.assert_allclose([line["box"] for line in found], boxes, atol=10 * scale)


@pytest.mark.parametrize(("paper", "ink"), [("navy", "white"), ((0, 0, 0, 0), "black")])
def test_the_paper_may_be_dark_or_transparent(client, paper, ink):
    assert texts(client, drawn(LINES[:1], (320, 96), paper, ink)[0]) == ["Invoice 2048"]


def test_many_crops_share_batches_and_keep_their_order(server, client):
    def runs():
        return server.metric("batch_size_count", model="ocr-recogniser")

    lines, before = [(f"Room{100 + n}", (20, 10 + 44 * n), 24) for n in range(20)], runs()

    assert texts(client, drawn(lines, (192, 896))[0]) == [text for text, *_ in lines]
    assert runs() - before < len(lines)


def test_callers_at_once_get_their_own_lines(client):
    words = [f"Ticket{4200 + n}" for n in range(8)]
    images = [drawn([(word, (20, 15), 28)], (256, 64))[0] for word in words]

    with ThreadPoolExecutor(len(images)) as threads:
        found = list(threads.map(lambda image: texts(client, image), images))

    assert found == [[word] for word in words]


@pytest.mark.parametrize("size", [(640, 320), (1, 1), (5000, 2)])
def test_a_blank_image_has_no_lines(client, size):
    assert client.invoke("ocr", drawn([], size)[0]) == {"lines": []}


def test_what_is_no_image_is_the_callers_mistake(server):
    for body in (b"", b"text", drawn(LINES)[0][:2000], saved(Image.new("1", (9000, 9000)), "PNG")):
        reply = server.post("/models/ocr/invoke", content=body)

        assert "image" in refusal(reply, 400, "invalid_request")["error"]


def test_patches_are_those_that_scipy_finds(folder):
    patches = runpy.run_path(folder / "ocr/hooks.py")["patches"]

    for seed in range(50):
        mask = np.random.default_rng(seed).random((24, 24)) < seed / 70
        found = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])

        assert list(patches(mask)) == [(x.start, y.start, x.stop, y.stop) for y, x in found]


def test_the_manuals_call_works(server, tmp_path):
    (tmp_path / "note.png").write_bytes(drawn(LINES)[0])

    check_step(*CALLING, port=server.port, cwd=tmp_path)
