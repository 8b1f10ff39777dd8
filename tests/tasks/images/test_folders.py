"""`shapeserve predict` on a folder of photos."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from shapeserve import errors
from tests.support.graphs import dense, oracle
from tests.support.photos import CLASSIFIER, LABELS, VIT, add_model, noise, saved, scorer, tensor
from tests.support.tables import predict

MODEL = "animals/model.onnx"
PHOTOS = {f"{at:02}.PNG": noise(16, 16, at) for at in range(20)}
PHOTOS |= {"inner/é, b.png": noise(16, 16, 20), "no-suffix": noise(16, 16, 21)}


@pytest.fixture(autouse=True)
def album(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_model(tmp_path, "animals", scorer(), preprocessor_config=VIT, config=CLASSIFIER)
    Path("album/inner").mkdir(parents=True)
    for name, image in PHOTOS.items():
        Path("album", name).write_bytes(saved(image))


def logits():
    x = np.concatenate([tensor(image, mean=0.5, std=0.5) for image in PHOTOS.values()])
    return oracle(scorer(), {"x": x.astype(np.float32)})["y"]


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def test_each_photo_gets_a_row_with_its_best_labels():
    Path("album/notes.txt").write_text("Holidays")
    Path("album/._00.PNG").write_text("what macOS leaves on a memory card")
    Path("album/again").symlink_to(".")
    os.mkfifo("album/pipe.png")
    order, chances = np.argsort(-logits()), np.exp(logits()) / np.exp(logits()).sum(1)[:, None]

    result = predict(MODEL, "album", "-o", "out.csv", "--top", 2)

    rows = rows_of("out.csv")
    assert [row["file"] for row in rows] == [*PHOTOS]
    assert [[r["label"], r["label_2"]] for r in rows] == np.array(LABELS)[order[:, :2]].tolist()
    np.testing.assert_allclose([float(row["score"]) for row in rows], chances.max(1), atol=1e-5)
    assert "no photos: 3" in result.stderr


def test_one_photo_may_be_named():
    predict(MODEL, "album/03.PNG", "-o", "out.csv")

    [row] = rows_of("out.csv")
    assert (row["file"], row["label"]) == ("03.PNG", LABELS[logits()[3].argmax()])


def test_an_output_may_be_asked_for():
    predict(MODEL, "album", "-o", "out.parquet", "--output", "y")

    np.testing.assert_allclose(pq.read_table("out.parquet")["y"].to_pylist(), logits(), atol=1e-5)


def test_a_bad_photo_stops_the_job_or_goes_to_the_errors_file():
    Path("album/05a.jpg").write_bytes(saved(noise(), "JPEG")[:700])
    Path("album/drawing.gif").write_bytes(saved(noise(), "GIF"))
    Path("album/gone.jpg").symlink_to("nowhere")
    Path("album/large.png").write_bytes(saved(noise(100, 100)))

    with pytest.raises(errors.InvalidValue, match=r"'05a\.jpg' is a JPEG file that is damaged"):
        predict(MODEL, "album", "-o", "out.jsonl")
    assert not Path("out.jsonl").exists()
    predict(MODEL, "album", "-o", "out.jsonl", "--errors", "bad.csv", "--max-image-pixels", 9999)

    written = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["file"] for row in written] == [*PHOTOS]
    reasons = ("cut short", "is GIF", "cannot read 'gone.jpg'", "--max-image-pixels")
    for row, reason in zip(rows_of("bad.csv"), reasons, strict=True):
        assert reason in row["error"]


def test_a_mistake_is_explained(tmp_path):
    add_model(tmp_path, "numbers", dense())

    for arguments, why in [
        (("numbers/model.onnx", "album"), "takes no photos"),
        ((MODEL, "numbers"), "there is no photo in"),
        ((MODEL, "album", "--keep", "id"), "not for photos"),
        ((MODEL, "album", "--top", 2, "--output", "y"), "--top is for labels"),
        ((MODEL, "album/absent.png"), "cannot read 'album/absent.png'"),
    ]:
        with pytest.raises(errors.InvalidRequest, match=why):
            predict(*arguments)
