"""Photos at /predict and /classify: the kinds of file, several at once, limits and the client."""

import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from shapeserve import Client, errors
from tests.support.crowd import together
from tests.support.graphs import dense, floats, graph, oracle
from tests.support.photos import (
    ANY_SIZE,
    CLASSIFIER,
    LABELS,
    VIT,
    add_model,
    noise,
    pixels,
    saved,
    scorer,
    send,
    tensor,
)
from tests.support.server import Server, eventually, output, refusal

PHOTO = saved(noise())
MAX_PIXELS, BUDGET = 4_000_000, 24 << 20
AS_IT_IS = '[inputs.x.image]\nresize = "none"\nscale = 1\nlayout = "NCHW"'
CENTRED = graph(
    "(float[N, 3, 16, 16] x) => (float[N, 3, 16, 16] y) { m = ReduceMean(x)  y = Sub(x, m) }", 17
)
SLOW = graph(
    """(float[N, 3, 16, 16] x) => (float[N, 768] y) {
        flat = Flatten(x)  a = MatMul(flat, w)  b = Relu(a)  y = MatMul(b, v)
    }""",
    w=floats(768, 4096) / 30,
    v=floats(4096, 768) / 60,
)
FINDER = graph("(float[N, 3, 16, 16] x) => (int64[4, K] y) { y = NonZero(x) }")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    described = {"preprocessor_config": VIT, "config": CLASSIFIER}
    add_model(folder, "animals", scorer(), **described)
    add_model(folder, "one-row", scorer(rows=1), **described)
    add_model(folder, "broken", scorer(last="Log"), **described)
    for id, model in {"centred": CENTRED, "slow": SLOW, "finder": FINDER}.items():
        add_model(folder, id, model, preprocessor_config=VIT)
    add_model(folder, "same", ANY_SIZE, AS_IT_IS)
    by_edge = {"image_processor_type": "CLIPImageProcessor", "size": 200, "crop_size": 8}
    add_model(folder, "by-edge", ANY_SIZE, preprocessor_config=by_edge)
    add_model(folder, "numbers", dense())
    limits = "--max-image-pixels", MAX_PIXELS, "--max-queue-bytes", BUDGET, "--max-queue", 12
    with Server(folder, *limits) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def logits(photo):
    with Image.open(io.BytesIO(photo)) as image:
        x = tensor(image.resize((16, 16), Image.Resampling.BILINEAR), mean=0.5, std=0.5)
    return oracle(scorer(), {"x": x.astype(np.float32)})["y"][0]


def assert_labels(results, photo, top=5):
    scores = np.exp(logits(photo)) / np.exp(logits(photo)).sum()
    best = np.argsort(-scores)[:top]
    assert [each["label"] for each in results] == [LABELS[at] for at in best]
    np.testing.assert_allclose([each["score"] for each in results], scores[best], atol=1e-5)


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PHOTO[24:29]
    return PHOTO[:12] + header + struct.pack(">I", zlib.crc32(header)) + PHOTO[33:]


def curl(server, *arguments):
    command = ["curl", "-s", f"{server.base_url}/models/animals/classify", *arguments]
    return subprocess.check_output(command, text=True)


# Labels


def test_a_photo_gets_its_five_best_labels(server):
    reply = send(server, "animals/classify", PHOTO)

    assert (reply.json()["model"], reply.headers["x-model-version"]) == ("animals", "1")
    [results] = reply.json()["results"]
    assert_labels(results, PHOTO)


def test_options_come_in_the_query_or_in_the_form(server):
    [every] = send(server, "animals/classify?top=all&raw_scores=true", PHOTO).json()["results"]
    form = server.post("/models/animals/classify", files={"image": PHOTO}, data={"top": "2"})

    np.testing.assert_allclose([e["score"] for e in every], np.sort(logits(PHOTO))[::-1], atol=1e-5)
    assert_labels(form.json()["results"][0], PHOTO, top=2)
    refusal(send(server, "animals/classify?version=2", PHOTO), 404, "not_found")


@pytest.mark.parametrize("query", ["top=0", "top=many", "top=٣", "raw_scores=maybe", "topp=1"])
def test_a_bad_option_is_refused(server, query):
    error = refusal(send(server, f"animals/classify?{query}", PHOTO), 400, "invalid_request")

    assert query[:3] in error["error"]


def test_scores_that_are_no_numbers_are_the_models_fault(server):
    refusal(send(server, "broken/classify", PHOTO), 500, "engine_failed")


def test_curl_sends_a_body_or_files_and_is_told_when_it_spoils_them(server, tmp_path):
    (path := tmp_path / "à b.png").write_bytes(PHOTO)

    assert curl(server, "--data-binary", f"@{path}") == curl(server, "-F", f"file=@{path}")
    assert curl(server, "-T", path, "-X", "POST") == curl(server, "-F", f"file=@{path}")
    assert "use --data-binary" in curl(server, "-d", f"@{path}")
    assert "-F file=@PATH" in curl(server, "-F", f"file={path}")
    assert "unknown field 'file'" in curl(server, "-F", f"file=@{path}", "-F", f"file={path}")


def test_each_model_says_what_it_takes(server):
    url = {"inputs": [f"{server.base_url}/health"]}

    assert "No path or URL is fetched" in server.post("/models/animals/classify", json=url).text
    assert "preprocessor_config.json" in send(server, "numbers/predict", PHOTO).text
    assert "call /predict" in send(server, "same/classify", PHOTO).text


def test_tensors_are_taken_as_before_whatever_type_they_state(server):
    body = '{"inputs": {"x": [[[[1.5]]]]}}'

    for stated in ("image/png", "multipart/form-data; boundary=a"):
        reply = server.post("/models/same/predict", content=body, headers={"content-type": stated})
        assert output(reply).item() == 1.5


def test_outputs_may_be_chosen_and_come_as_npz(server):
    reply = server.post("/predict?model=animals", content=PHOTO, headers={"accept": "npz"})

    with np.load(io.BytesIO(reply.content)) as arrays:
        np.testing.assert_allclose(arrays["y"], [logits(PHOTO)], atol=1e-5)
    refusal(send(server, "animals/predict?outputs=z", PHOTO), 400, "unknown_tensor")


# Kinds of file


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *[(mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")],
        *[(mode, "JPEG", {}) for mode in ("L", "RGB", "CMYK")],
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [noise(seed=1)]}),
        ("RGB", "PNG", {"save_all": True, "append_images": [noise(seed=1)]}),
        ("RGB", "WEBP", {"save_all": True, "append_images": [noise(seed=1)]}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
    ],
)
def test_any_kind_of_file_gives_its_first_frames_colours(server, mode, format, options):
    image = noise().convert(mode)
    if "A" in mode:
        image.putalpha(noise(seed=2).convert("L"))
    photo = saved(image, format, **options)

    with Image.open(io.BytesIO(photo)) as read:
        expected = tensor(read.convert("RGBA").convert("RGB"), scale=1)
    np.testing.assert_array_equal(pixels(server, "same", photo), expected)
    assert "Warning" not in server.log


def test_sixteen_bits_are_scaled_to_eight(server):
    values = np.arange(0, 65536, 257, np.uint16).reshape(16, 16)

    got = pixels(server, "same", saved(Image.fromarray(values)))

    np.testing.assert_array_equal(got[0], [values >> 8] * 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(server, format):
    for orientation in range(10):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        photo = saved(noise(9, 5), format, exif=exif)

        with Image.open(io.BytesIO(photo)) as read:
            expected = tensor(ImageOps.exif_transpose(read), scale=1)
        np.testing.assert_array_equal(pixels(server, "same", photo), expected)


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12"])
def test_damaged_exif_data_is_passed_over(server, exif):
    plain, damaged = saved(noise(), "JPEG"), saved(noise(), "JPEG", exif=exif)

    np.testing.assert_array_equal(pixels(server, "same", damaged), pixels(server, "same", plain))
    assert "Warning" not in server.log


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_the_callers_mistake(server, format):
    whole = saved(noise(), format)

    for end in (13, 30, len(whole) // 2, len(whole) - 40):
        error = refusal(send(server, "animals/classify", whole[:end]), 400, "invalid_request")
        assert "damaged or cut short" in error["error"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_no_damage_is_blamed_on_the_server(server, format):
    rng, whole = np.random.default_rng(0), saved(noise(8, 8), format)

    for _ in range(60):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole), size=3)] = rng.integers(256, size=3)
        assert send(server, "animals/classify", damaged.tobytes()).status_code in (200, 400, 413)


def test_what_is_no_photo_is_named(server):
    bodies = {f"is {format}": saved(noise(), format) for format in ("GIF", "BMP", "TIFF")}
    bodies |= {"is HEIC": b"\0\0\0\x18ftypheic\0\0\0\0", "is no image": b"<html>", "is empty": b""}

    for problem, body in bodies.items():
        stated = {"headers": {"content-type": "image/jpeg"}}
        for reply in (
            send(server, "animals/classify", body),
            send(server, "same/predict", body, **stated),
        ):
            error = refusal(reply, 400, "invalid_request")["error"]
            assert error == f"the body {problem}; send JPEG, PNG or WebP"


# Limits


def test_pixels_are_counted_before_they_are_decoded(server):
    webp = bytearray(saved(noise(), "WEBP", lossless=True))
    webp[21:25] = struct.pack("<I", 16000 | 16000 << 14)
    jpeg = saved(noise(), "JPEG").replace(struct.pack(">HH", 37, 50), b"\xff\x00" * 2, 1)

    for bomb in png_claiming(2001, 2000), png_claiming(2**31 - 1, 2**31 - 1), jpeg:
        error = refusal(send(server, "animals/classify", bomb), 413, "too_large")
        assert (error["limit"], "--max-image-pixels" in error["error"]) == (MAX_PIXELS, True)
    refusal(send(server, "animals/classify", bytes(webp)), 413, "too_large")


def test_a_thin_photo_cannot_grow_without_end(server):
    thin = saved(Image.new("L", (1, 2000)))

    assert (
        "once resized" in refusal(send(server, "by-edge/predict", thin), 413, "too_large")["error"]
    )
    assert send(server, "animals/classify", thin).is_success
    assert refusal(send(server, "same/predict", png_claiming(1, 70000)), 413, "too_large")["limit"]


def test_a_small_file_cannot_take_long_to_decode(server):
    jpeg = saved(noise(), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    scans = jpeg[:-2] + last_scan * 100 + jpeg[-2:]
    padded = jpeg[:2] + b"\xff" * 600_000 + jpeg[2:]

    assert "110 scans" in refusal(send(server, "same/predict", scans), 413, "too_large")["error"]
    assert "reads" in refusal(send(server, "same/predict", padded), 400, "invalid_request")["error"]


def test_decoded_bytes_count_in_the_budget_only_while_they_exist(server):
    fits, too_large = (saved(Image.new("RGB", (side, side))) for side in (1500, 2000))

    error = refusal(send(server, "animals/classify", too_large), 413, "too_large")
    assert (error["limit"], "--max-queue-bytes" in error["error"]) == (BUDGET, True)
    replies = together(lambda photo: send(server, "animals/classify", photo), [fits] * 8)
    assert {reply.status_code for reply in replies} == {200, 503}
    for _ in range(3):
        refusal(send(server, "animals/classify", fits[:-200]), 400, "invalid_request")
    assert send(server, "animals/classify", *[fits] * 3).is_success


def test_a_request_that_is_given_up_leaves_nothing_behind(server):
    large, hurried = saved(Image.new("RGB", (1500, 1500))), {"request-timeout": "0.005"}

    for photos in [large], [large] * 3, [PHOTO] * 100:
        refusal(send(server, "slow/predict", *photos, headers=hurried), 504, "deadline_exceeded")

    assert send(server, "animals/classify", large).is_success


# Several photos


@pytest.mark.parametrize("id", ["animals", "one-row"])
def test_each_of_many_photos_gets_its_own_labels(server, id):
    photos = [saved(noise(20 + at, 30, at), ("PNG", "JPEG", "WEBP")[at % 3]) for at in range(40)]

    results = send(server, f"{id}/classify", *photos).json()["results"]

    for each, photo in zip(results, photos, strict=True):
        assert_labels(each, photo)


def test_photos_do_not_affect_each_other_in_a_model_that_mixes_rows(server):
    photos = PHOTO, saved(Image.new("RGB", (9, 9), "white"))

    alone = np.concatenate([pixels(server, "centred", photo) for photo in photos])

    np.testing.assert_array_equal(pixels(server, "centred", *photos), alone)


def test_outputs_that_cannot_be_joined_are_refused(server):
    for id in ("same", "finder"):
        reply = send(server, f"{id}/predict", PHOTO, saved(noise(9, 9)))

        assert "one photo in each request" in refusal(reply, 400, "invalid_request")["hint"]
        assert send(server, f"{id}/predict", PHOTO).is_success


def test_a_bad_file_among_several_is_named(server):
    error = refusal(send(server, "animals/classify", PHOTO, b"text"), 400, "invalid_request")

    assert error["item"] == 1
    assert error["error"].startswith("file 1 of the form, '1.png', is no image")


def test_the_photos_of_different_callers_share_a_run(server):
    photos = [saved(noise(seed=seed)) for seed in range(10)]
    alone = [pixels(server, "slow", photo) for photo in photos]

    def have_shared():
        got = together(lambda photo: pixels(server, "slow", photo), photos)
        np.testing.assert_allclose(got, alone, atol=1e-4)
        runs, rows = (server.metric(f"batch_size_{n}", model="slow") for n in ("count", "sum"))
        return runs - before[0] < rows - before[1]

    before = [server.metric(f"batch_size_{name}", model="slow") for name in ("count", "sum")]
    eventually(have_shared)


# The client


def test_the_client_takes_paths_and_bytes(client, tmp_path):
    (path := tmp_path / 'a "b".jpg').write_bytes(other := saved(noise(seed=1), "JPEG"))

    assert_labels(client.classify("animals", PHOTO), PHOTO)
    assert_labels(client.classify("animals", path, top=None, version=1), other, top=None)
    with path.open("rb") as file:
        assert_labels(client.classify("animals", file), other)
    first, second = client.classify("animals", iter([path, memoryview(PHOTO)]), top=1)
    assert_labels(first, other, top=1)
    assert_labels(second, PHOTO, top=1)
    [best, *_] = client.classify("animals", path, raw_scores=True)
    assert best["score"] == pytest.approx(logits(other).max(), abs=1e-5)


def test_the_client_never_opens_a_str(client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PHOTO)

    for inputs in str(path), [str(path), PHOTO], noise():
        with pytest.raises(errors.InvalidRequest, match="a Path or bytes"):
            client.classify("animals", inputs)
    with pytest.raises(errors.InvalidRequest, match="top_k"):
        client.classify("animals", path, top_k=1)
