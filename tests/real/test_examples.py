"""The two examples of docs/hooks.md, prepared and called as that page says."""

import io
import json
import subprocess
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from shapeserve import Client, errors
from tests.support.crowd import together
from tests.support.graphs import ROOT, oracle
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.server import Server

pytestmark = pytest.mark.real

STEPS = steps(example("docs/hooks.md", "$ pip install"))
PREPARING, (STARTING, _), CALLING = STEPS[:3], STEPS[3], STEPS[4:]
PHOTOS = files("sklearn.datasets.images")
SENTENCES = [
    "A man is playing a guitar.",
    "Someone strums an instrument on a stage before a small crowd, late on a warm night in May.",
    "Interest rates rose again.",
    "The central bank made borrowing dearer.",
]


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


def curl(server, model, *arguments):
    command = ["curl", "-s", f"{server.base_url}/models/{model}/invoke", *arguments]
    return json.loads(subprocess.check_output(command))


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def names(reply):
    return [entry["label"].partition(",")[0] for entry in reply["labels"]]


@pytest.mark.parametrize("step", CALLING)
def test_the_pages_calls_print_what_it_shows(server, folder, step):
    check_step(*step, port=server.port, cwd=folder.parent)


def test_the_folder_holds_two_models_that_batch(client):
    found = {m["id"]: (m["state"], m["hooks"], m["batching"]["enabled"]) for m in client.models()}

    assert found == {"photo": ("ready", True, True), "sentences": ("ready", True, True)}


# The flower is a dahlia, for which ImageNet has no class.
@pytest.mark.parametrize(
    ("photo", "label", "among"), [("china.jpg", "palace", 1), ("flower.jpg", "daisy", 5)]
)
def test_a_photo_gets_labels_that_fit_it(server, photo, label, among):
    raw = curl(server, "photo", "--data-binary", f"@{PHOTOS / photo}")

    assert len(names(raw)) == 5
    assert label in names(raw)[:among]
    assert curl(server, "photo", "-F", f"file=@{PHOTOS / photo}") == raw


def test_the_scores_are_the_engines(client, folder):
    image = Image.open(io.BytesIO((PHOTOS / "china.jpg").read_bytes())).resize((256, 256))
    pixels = (np.asarray(image)[16:240, 16:240] / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    feeds = {"pixel_values": np.float32(pixels.transpose(2, 0, 1)[None])}
    [logits] = oracle(folder / "photo/model.onnx", feeds)["logits"]
    best, labels = np.argsort(-logits)[:7], (folder / "photo/labels.txt").read_text().splitlines()

    reply = client.invoke("photo", saved(image, "PNG"), query={"top": 7})["labels"]

    assert [entry["label"] for entry in reply] == [labels[index] for index in best]
    expected = np.exp(logits[best]) / np.exp(logits).sum()
    np.testing.assert_allclose([entry["score"] for entry in reply], expected, atol=1e-4)


def test_photos_come_in_many_kinds(client):
    image = Image.open(io.BytesIO((PHOTOS / "china.jpg").read_bytes()))
    upright = client.invoke("photo", saved(image, "PNG"))
    (on_its_side := Image.Exif())[0x0112] = 6

    turned = saved(image.rotate(90, expand=True), "PNG", exif=on_its_side)
    assert client.invoke("photo", turned) == upright
    assert client.invoke("photo", saved(image.convert("RGBA"), "PNG")) == upright
    for body in (saved(image.convert("L"), "JPEG"), saved(image.resize((1, 3)), "GIF")):
        assert len(names(client.invoke("photo", body))) == 5


def test_what_is_no_photo_is_the_callers_mistake(client):
    whole = (PHOTOS / "flower.jpg").read_bytes()

    for body in (b"", b"text", whole[:5000], saved(Image.new("1", (9000, 9000)), "PNG")):
        with pytest.raises(errors.InvalidRequest, match="image"):
            client.invoke("photo", body)
    with pytest.raises(errors.InvalidRequest, match="top"):
        client.invoke("photo", whole, query={"top": "many"})


def test_similar_sentences_are_closer(server):
    reply = curl(server, "sentences", "-d", json.dumps({"sentences": SENTENCES}))

    embeddings = np.array(reply["embeddings"])
    similarity = embeddings @ embeddings.T
    assert embeddings.shape == (4, 384)
    np.testing.assert_allclose(similarity.diagonal(), 1, atol=1e-5)
    assert list((similarity - np.eye(4)).argmax(1)) == [1, 0, 3, 2]


def test_embeddings_are_the_engines_whatever_they_are_padded_or_batched_with(server, folder):
    tokenizer = Tokenizer.from_file(folder / "sentences/tokenizer.json").compile()
    expected = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.encode(sentence, padding=None).ids])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = oracle(folder / "sentences/model.onnx", feeds)["last_hidden_state"][0].mean(0)
        expected.append(mean / np.linalg.norm(mean))

    def embed(*sentences):
        reply = server.post("/models/sentences/invoke", json={"sentences": sentences})
        return reply.json()["embeddings"]

    np.testing.assert_allclose(embed(*SENTENCES), expected, atol=1e-5)
    np.testing.assert_allclose(np.vstack(together(embed, SENTENCES * 6)), expected * 6, atol=1e-5)


def test_odd_sentences_are_embedded_and_other_json_is_refused(client):
    odd = json.dumps({"sentences": ["", "猫", "\ud800", "word " * 5000]})

    assert np.isfinite(client.invoke("sentences", odd)["embeddings"]).all()
    for body in ({}, ["a"], {"sentences": "a"}, {"sentences": []}, {"sentences": [1]}, "a"):
        with pytest.raises(errors.InvalidRequest):
            client.invoke("sentences", body)
