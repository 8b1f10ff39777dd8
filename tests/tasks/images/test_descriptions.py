"""What the files beside a model, and its settings, say about its photos."""

import json
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.graphs import dense, floats, graph, identity
from tests.support.manual import example
from tests.support.photos import (
    ANY_SIZE,
    CLASSIFIER,
    LABELS,
    MEAN,
    STD,
    VIT,
    add_model,
    noise,
    pixels,
    saved,
    scorer,
    send,
    tensor,
)
from tests.support.server import Server, eventually, refusal

IMAGE = noise(50, 37)
PHOTO = saved(IMAGE)
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
SMALL = IMAGE.resize((16, 16), BILINEAR)
FIXED = identity(shape="[N, 3, 16, 16]")
TABLE = "[inputs.x.image]\n"
SCALED = f'{TABLE}scale = "1/255"\n'
NAMED = f"labels = {LABELS}\n"
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 16, "crop_pct": 0.8}
TWO_INPUTS = graph("(float[N, 3, 16, 16] x, float[1] k) => (float[] y) { y = Mul(x, k) }")
ONE_SIZE = graph(
    "(float[N, C, H, W] x) => (float[N, 7] y) { flat = Flatten(x)  y = MatMul(flat, w) }",
    w=floats(768, 7),
)


def timm(**options):
    usual = {"input_size": [3, 16, 16], "crop_pct": 0.8, "mean": MEAN, "std": STD}
    return {"config": {"architecture": "resnet18", "pretrained_cfg": usual | options}}


def vit(**options):
    return {"preprocessor_config": VIT | options}


# A model that gives its input back, its files, and the pixels that they call for.
READ = {
    "vit": (FIXED, vit(), tensor(SMALL, mean=0.5, std=0.5)),
    "by-model-type": (
        FIXED,
        {"preprocessor_config": {"size": 16}, "config": {"model_type": "vit"}},
        tensor(SMALL, mean=0.5, std=0.5),
    ),
    "nested": (
        FIXED,
        {"processor_config": {"image_processor": VIT | {"do_normalize": False}}, **vit()},
        tensor(SMALL),
    ),
    "from-notepad": (
        FIXED,
        {"preprocessor_config": json.dumps(VIT | {"do_pad": None}).encode("utf-16")},
        tensor(SMALL, mean=0.5, std=0.5),
    ),
    # The two libraries round the start of a crop differently.
    "convnext": (
        FIXED,
        {"preprocessor_config": CONVNEXT | {"image_mean": MEAN, "image_std": STD}},
        tensor(IMAGE.resize((27, 20), BICUBIC).crop((5, 2, 21, 18)), mean=MEAN, std=STD),
    ),
    "timm": (
        FIXED,
        timm(),
        tensor(IMAGE.resize((27, 20), BICUBIC).crop((6, 2, 22, 18)), mean=MEAN, std=STD),
    ),
    "channels-last": (
        identity("float16", "[N, 16, 16, 3]"),
        vit(do_normalize=False),
        tensor(SMALL).transpose(0, 2, 3, 1).astype(np.float16),
    ),
    "table": (
        FIXED,
        {"toml": f'{TABLE}size = 20\nresize = "shortest_edge"\nmean = {MEAN}\nstd = {STD}'},
        tensor(IMAGE.resize((27, 20), BILINEAR).crop((6, 2, 22, 18)), mean=MEAN, std=STD),
    ),
    "table-over-files": (FIXED, {"toml": SCALED, **vit(do_pad=True)}, tensor(SMALL)),
    "bytes": (identity("uint8", "[1, 16, 16, 3]"), {"toml": TABLE}, np.asarray(SMALL)[None]),
    "grey": (
        identity(shape="[N, 1, H, W]"),
        {"toml": f'{SCALED}size = [5, 9]\nresample = "bicubic"'},
        tensor(IMAGE.convert("L").resize((9, 5), BICUBIC)),
    ),
    "caffe": (
        FIXED,
        {"toml": f'{TABLE}channels = "bgr"\nscale = 1\nmean = [104, 117, 123]'},
        tensor(np.asarray(SMALL)[:, :, ::-1], scale=1, mean=[104, 117, 123]),
    ),
    "letterbox": (
        FIXED,
        {"toml": f'{SCALED}resize = "longest_edge"\nfill = 114'},
        tensor(ImageOps.expand(IMAGE.resize((16, 12), BILINEAR), (0, 2), (114,) * 3)),
    ),
}
# These still serve tensors, and their notice has this text.
REFUSED = {
    "option": (FIXED, vit(do_pad=True), "the option 'do_pad' of ViTImageProcessor"),
    "others-option": (FIXED, vit(crop_pct=0.9), "the option 'crop_pct'"),
    "own-code": (FIXED, vit(auto_map={"AutoImageProcessor": "a.B"}), "'auto_map'"),
    "class": (FIXED, vit(image_processor_type="DetrImageProcessor"), "'DetrImageProcessor'"),
    "no-class": (FIXED, {"preprocessor_config": {"size": 16}}, "image_processor_type is missing"),
    "edges": (ANY_SIZE, vit(size={"shortest_edge": 8, "longest_edge": 9}), "longest_edge"),
    "filter": (FIXED, vit(resample=9), "resample"),
    "huge": (ANY_SIZE, vit(size=10**9), "size"),
    "zero": (FIXED, vit(image_std=[1, 0, 1]), "std cannot be 0"),
    "two-means": (FIXED, vit(image_mean=[1, 0]), "mean has 2 values"),
    "crop-mode": (FIXED, timm(crop_mode="random"), "crop_mode"),
    "not-json": (FIXED, {"preprocessor_config": b"{"}, "is not valid JSON"),
    "other-size": (FIXED, vit(size=20), "becomes [1, 3, 20, 20], but input 'x' takes"),
    "hidden-size": (ONE_SIZE, vit(size=20), "which the graph refuses"),
    "uncropped": (FIXED, vit(size={"shortest_edge": 16}), "as its own shape makes it"),
    "integers": (identity("uint8", "[N, 3, 16, 16]"), vit(), "uint8, which cannot hold"),
    "eight-rows": (identity(shape="[8, 3, 16, 16]"), vit(), "resize its axis 0"),
    "two-inputs": (TWO_INPUTS, vit(), "it needs 'x', 'k'"),
}
# Settings that fail the load, and part of its reason.
FAILING = {
    "no-scale": (FIXED, TABLE, "set `scale`"),
    "large-mean": (FIXED, f"{TABLE}mean = 127.5\nstd = 127.5", "set `scale`"),
    "no-size": (identity(shape="[N, 3, H, W]"), SCALED, "set `size`"),
    "no-resize": (FIXED, f"{SCALED}size = 20\ncrop = 16", "set `resize`"),
    "no-layout": (ANY_SIZE, f"{SCALED}size = 16", "set `layout`"),
    "misspelt": (FIXED, f"{SCALED}stdd = 1", "did you mean 'std'?"),
    "fraction": (FIXED, f'{TABLE}scale = "1/0"', "a fraction such as"),
    "no-such-input": (FIXED, "[inputs.image.image]", "unknown input 'image'"),
    "not-a-photo": (dense(), SCALED, "four axes"),
    "no-table": (scorer(), 'activation = "softmax"', "[inputs.NAME.image]"),
    "no-scores": (FIXED, f'task = "classify"\n{NAMED}{SCALED}', "one row of floats"),
}
MULTI_LABEL = CLASSIFIER | {"problem_type": "multi_label_classification"}
# The activation of each, or why it gives no labels.
SCORED = {
    "one-label": (
        scorer(),
        {"config": CLASSIFIER, "toml": 'task = "classify"', **vit()},
        "softmax",
    ),
    "multi-label": (scorer(), {"config": MULTI_LABEL, **vit()}, "sigmoid"),
    "timm-names": (scorer(), timm(num_classes=7, label_names=LABELS), "softmax"),
    "own-labels": (scorer(), {"toml": NAMED, **timm(num_classes=7)}, "softmax"),
    "own-softmax": (scorer(last="Softmax"), {"toml": NAMED + SCALED}, "none"),
    "stated": (scorer(), {"toml": f'activation = "sigmoid"\n{NAMED}{SCALED}'}, "sigmoid"),
    "unstated": (scorer(), {"toml": NAMED + SCALED}, "set `activation`"),
    "features": (scorer(), timm(num_classes=0), "nothing says that it is a classifier"),
    "other-head": (scorer(classes=3), {"config": CLASSIFIER, **vit()}, "3 scores, but has 7"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    for id, (model, files, _) in (READ | REFUSED | SCORED).items():
        add_model(folder, id, model, **files)
    for id, (model, toml, _) in FAILING.items():
        add_model(folder, id, model, toml)
    add_model(folder, "a-first", scorer(), **timm(num_classes=7))
    page = graph(
        "(float[N, 3, 224, 224] pixel_values) => (float[] y) { y = Flatten(pixel_values) }"
    )
    add_model(folder, "page", page, example("docs/photos.md", "activation"))
    add_model(folder, "unrelated", FIXED, config=["anything"])
    add_model(folder, "sound", dense(), preprocessor_config={"sampling_rate": 16000})
    add_model(folder, "edited", FIXED, **vit())
    add_model(folder, "resized", identity(shape="[N, 3, H, W]"), **vit())
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize("id", READ)
def test_the_pixels_are_those_described(server, id):
    np.testing.assert_allclose(pixels(server, id, PHOTO), READ[id][2], rtol=0, atol=1e-6)
    assert "notices" not in server.info(id)


def test_the_pages_table_is_torchvisions(server):
    expected = IMAGE.resize((345, 256), BILINEAR).crop((60, 16, 284, 240))

    got = pixels(server, "page", PHOTO).reshape(1, 3, 224, 224)

    np.testing.assert_allclose(got, tensor(expected, mean=MEAN, std=STD), atol=1e-6)


@pytest.mark.parametrize("id", REFUSED)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(server, id):
    info, why = server.info(id), REFUSED[id][2]

    assert (info["state"], "image" in info) == ("ready", False)
    assert why in info["notices"][0]
    assert why in refusal(send(server, f"{id}/predict", PHOTO), 400, "invalid_request")["error"]


@pytest.mark.parametrize("id", FAILING)
def test_settings_that_leave_a_doubt_name_what_settles_it(server, id):
    assert FAILING[id][2] in server.info(id)["reason"]


@pytest.mark.parametrize("id", SCORED)
def test_scores_are_made_as_the_model_says_or_not_at_all(server, id):
    [y], expected = pixels(server, id, PHOTO), SCORED[id][2]
    ways = {"softmax": np.exp(y) / np.exp(y).sum(), "sigmoid": 1 / (1 + np.exp(-y)), "none": y}

    reply = send(server, f"{id}/classify?top=all", PHOTO)

    assert server.info(id).get("task") == ("classify" if expected in ways else None)
    if expected in ways:
        got = {each["label"]: each["score"] for each in reply.json()["results"][0]}
        np.testing.assert_allclose([got[label] for label in LABELS], ways[expected], atol=1e-6)
    else:
        assert expected in refusal(reply, 400, "invalid_request")["error"]


def test_a_model_says_what_it_does_with_a_photo(server):
    info = server.info("a-first")

    assert info["image"] == {
        "input": "x",
        "layout": "NCHW",
        "channels": "RGB",
        "resize": "shortest_edge",
        "size": [20, 20],
        "resample": "bicubic",
        "crop": [16, 16],
        "scale": 1 / 255,
        "mean": MEAN,
        "std": STD,
        "activation": "softmax",
        "labels": [f"LABEL_{at}" for at in range(7)],
    }
    assert info["notices"] == ["its classes have no names; set `labels` in its settings file"]
    eventually(lambda: "/models/a-first/classify -F file=@photo.jpg" in server.log)
    assert "task     classify, into 7 classes" in server.log
    assert "photos   RGB, resized to cover 20 x 20 (bicubic), cropped to 16 x 16" in server.log


@pytest.mark.parametrize("id", ["unrelated", "sound"])
def test_files_that_are_not_about_photos_change_nothing(server, id):
    info = server.info(id)

    assert (info["state"], info.keys() & {"image", "notices"}) == ("ready", set())


def test_an_edited_file_is_followed_and_a_spoilt_one_is_not(server, folder):
    file = folder / "edited/preprocessor_config.json"

    file.write_text(json.dumps(VIT | {"do_normalize": False}))
    eventually(lambda: server.info("edited")["image"]["mean"] == [0])
    file.write_text("{")
    assert "not valid JSON" in eventually(lambda: server.info("edited").get("reason"))
    np.testing.assert_allclose(pixels(server, "edited", PHOTO), tensor(SMALL), atol=1e-6)


def test_a_resize_or_an_upload_takes_photos_if_they_fit_it(server):
    assert "no photos" in server.resize("resized", {"x": [-1, 3, 8, 8]}).json()["notices"][0]
    assert "image" in server.resize("resized", {"x": [-1, 3, 16, 16]}).json()
    assert "image" in server.upload("resized", scorer(), force=True).json()
    assert pixels(server, "resized", PHOTO).shape == (1, 7)


def test_without_the_extra_a_model_serves_tensors_and_names_it(serve, tmp_path):
    add_model(tmp_path, "m", FIXED, SCALED)
    program = "import sys; sys.modules['PIL'] = None; from shapeserve.cli import main; main()"
    server = serve(None, command=[sys.executable, "-c", program, "serve", str(tmp_path)])

    assert server.predict("m", {"x": tensor(SMALL).tolist()}).is_success
    assert "pip install 'shapeserve[images]'" in server.info("m")["notices"][0]
    assert "pip install 'shapeserve[images]'" in send(server, "m/predict", PHOTO).json()["error"]
