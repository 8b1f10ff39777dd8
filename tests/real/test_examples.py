"""The two examples of docs/hooks.md, prepared and called as that page says."""

import io
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from shapeserve import Client, errors
from tests.support.graphs import ROOT, oracle
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.photos import saved, tensor
from tests.support.server import Server

pytestmark = pytest.mark.real

STEPS = steps(example("docs/hooks.md", "$ pip install"))
PREPARING, (STARTING, _), CALLING = STEPS[:3], STEPS[3], STEPS[4:]
PHOTOS = files("sklearn.datasets.images")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("examples")
    (home / "examples").symlink_to(ROOT / "examples")
    (home / "palace.jpg").write_bytes((PHOTOS / "china.jpg").read_bytes())
    for step in PREPARING:
        check_step(*step, cwd=home, PIP_NO_INDEX="1")  # the dev extra has what they install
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


@pytest.mark.parametrize("step", CALLING)
def test_the_pages_calls_print_what_it_shows(server, folder, step):
    check_step(*step, port=server.port, cwd=folder.parent)


def test_the_folder_holds_two_models_that_batch(client):
    found = {m["id"]: (m["state"], m["hooks"], m["batching"]["enabled"]) for m in client.models()}

    assert found == {"detector": ("ready", True, True), "keywords": ("ready", True, True)}


def test_objects_are_the_engines_and_their_boxes_are_in_the_upright_photos_pixels(client, folder):
    """The photo is a strip, which the model sees at 1333 by 100, so that this is quick."""
    image = Image.open(io.BytesIO((PHOTOS / "china.jpg").read_bytes())).crop((0, 300, 640, 348))
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    pixels = tensor(image.resize((1333, 100), Image.Resampling.BILINEAR), mean=mean, std=std)
    found = oracle(folder / "detector/model.onnx", {"pixel_values": np.float32(pixels)})
    [logits], [boxes] = found["logits"], found["pred_boxes"]
    scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
    at, label = np.unravel_index(scores.argmax(), scores.shape)
    (on_its_side := Image.Exif())[0x0112] = 6
    turned = saved(image.rotate(90, expand=True).convert("RGBA"), "PNG", exif=on_its_side)

    best, *others = client.invoke("detector", turned, query={"threshold": 0})["objects"]

    assert len(others) == 99
    assert best["label"] == (folder / "detector/labels.txt").read_text().splitlines()[label]
    assert best["score"] == pytest.approx(scores.max(), abs=1e-3)
    x, y, width, height = boxes[at] * [640, 48, 640, 48]
    corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    assert best["box"] == pytest.approx(corners, abs=0.2)


def test_what_is_no_photo_is_the_callers_mistake(client):
    whole = (PHOTOS / "flower.jpg").read_bytes()

    for body in (b"", b"text", whole[:5000], saved(Image.new("1", (9000, 9000)), "PNG")):
        with pytest.raises(errors.InvalidRequest, match="image"):
            client.invoke("detector", body)
    with pytest.raises(errors.InvalidRequest, match="threshold"):
        client.invoke("detector", whole, query={"threshold": "many"})


def test_keywords_are_the_words_nearest_to_the_whole_by_the_engines_own_vectors(client, folder):
    text = "Although it rained, the violinist played the whole concerto."
    tokenizer = Tokenizer.from_file(folder / "keywords/tokenizer.json").compile()
    ids = np.array([tokenizer.encode(text, padding=None).ids])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    [vectors] = oracle(folder / "keywords/model.onnx", feeds)["last_hidden_state"]
    near = (
        vectors
        @ vectors.mean(0)
        / np.linalg.norm(vectors, axis=1)
        / np.linalg.norm(vectors.mean(0))
    )

    keywords = {each["word"]: each["score"] for each in client.invoke("keywords", text)["keywords"]}

    assert {"violinist", "concerto"} <= keywords.keys()
    assert keywords["concerto"] == pytest.approx(near[-3], abs=1e-5)
    for body in (" ", "word " * 1000):
        with pytest.raises(errors.InvalidRequest, match="up to 512 tokens"):
            client.invoke("keywords", body)
