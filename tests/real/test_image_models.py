"""Real image models and processors answer as transformers and timm do."""

import json
import shutil

import numpy as np
import pytest

from shapeserve import Client
from shapeserve.errors import InvalidSettings
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import FileReader
from shapeserve.runtime.context import Context
from shapeserve.runtime.program import Program
from shapeserve.tasks.files import TaskFiles
from shapeserve.tasks.images.description import describe
from shapeserve.tasks.images.photo import Photo
from tests.support.crowd import together
from tests.support.graphs import ROOT
from tests.support.image_exports import EXPORTS, SAMPLES, answers, export, photos
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.photos import ANY_SIZE
from tests.support.server import Server

pytestmark = pytest.mark.real

MODELS = ("resnet", "vit", "timm-resnet", "timm-vit")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    export(*MODELS, "processors")
    state = tmp_path_factory.mktemp("state")
    with (
        Server(EXPORTS, "--state-dir", state, "--load", "on-demand") as server,
        Client(str(server.base_url)) as client,
    ):
        yield client


def assert_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert [each["label"] for each in got] == [each["label"] for each in wanted]
        scores = ([each["score"] for each in row] for row in (got, wanted))
        np.testing.assert_allclose(*scores, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_labels_and_scores_are_the_librarys_alone_or_together(client, name):
    assert_same(client.classify(name, photos()), answers(name))
    assert_same(together(lambda photo: client.classify(name, photo), photos()), answers(name))
    assert client.model(name)["batching"]["enabled"]


def test_each_processor_gives_its_librarys_pixels_exactly(tmp_path):
    """With no server, which would take a minute to load so many models."""
    export("processors")
    (tmp_path / "m.onnx").write_bytes(ANY_SIZE)
    program = Program.load(ModelFile(FileReader(tmp_path / "m.onnx")), Context(1))
    refused = []

    for at, case in enumerate(answers("processors")):
        [(name, config)] = case.items()
        (tmp_path / name).write_text(json.dumps(config))
        with np.load(EXPORTS / f"processors/{at}.npz") as saved:
            expected = list(saved.values())
        try:
            described = describe(program, TaskFiles([tmp_path / name], {}), {}, {}, None)
        except InvalidSettings as error:
            refused += [str(error)] if expected else []
            continue
        assert expected, config
        for photo, wanted in zip(photos(), expected, strict=False):
            got = Photo(photo.read_bytes(), described, 10**7, photo.name).tensor()
            np.testing.assert_array_equal(got[0], wanted, str((config, photo)))

    # ConvNeXt would crop twice, and SegFormer not at all.
    assert len(refused) <= 6, refused
    assert all("do_center_crop" in error for error in refused), refused


def test_the_pages_commands_give_transformers_answers(client, tmp_path, monkeypatch):
    preparing, (starting, _), *calling = steps(example("docs/photos.md", "$ python examples"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copyfile(SAMPLES / "china.jpg", tmp_path / "palace.jpg")
    monkeypatch.chdir(tmp_path)
    check_step(*preparing)

    with Server(None, command=starting.removesuffix("&").split(), env=ACTIVATED) as server:
        for step in (*calling, *steps(example("docs/photos.md", "$ mkdir"))):
            check_step(*step, port=server.port)
        code = example("docs/photos.md", "from pathlib")
        exec(code.replace("localhost:8000", f"127.0.0.1:{server.port}"), {})
        with Client(str(server.base_url)) as own:
            assert_same(own.classify("resnet", photos()), answers("resnet"))
