"""Trying requests in the console, with every kind of input and output."""

import io
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from tests.support import scikit
from tests.support.console import numbers
from tests.support.graphs import ADD, DIGITS, ROOT, graph, identity, oracle, scale
from tests.support.server import Server, folder_of, npz

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
ODD_ID = f'a b#c?d%2F&é+"\\{MARKUP}'


def with_markup_for_names():
    model = onnx.load_from_string(identity("string"))
    [node] = model.graph.node
    model.graph.input[0].name = node.input[0] = f"x{MARKUP}"
    model.graph.output[0].name = node.output[0] = "__proto__"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"n{MARKUP}"
    return model.SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: identity(name, "[]") for name in ("float", "int64", "string", "bool")} | {
        "digits": DIGITS.read_bytes(),
        "add": ADD,
        "forest": scikit.forest(),
        "image": identity(shape="[N, 3, 32, 32]"),
        "scalar": identity(shape=""),
        "sequence": graph("(seq(float[N]) x) => (seq(float[N]) y) { y = Identity(x) }"),
        "optional": graph("(optional(float[N]) x) => (optional(float[N]) y) { y = Identity(x) }"),
        "map": graph(
            """(map(string, float) x) => (float[1, 2] y) {
                y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
            }"""
        ),
        ODD_ID: with_markup_for_names(),
    }
    folder = folder_of(tmp_path_factory.mktemp("requests"), **models)
    labelled = shutil.copytree(ROOT / "examples/triton", folder / "labelled")
    folder_of(labelled / "1", model=DIGITS.read_bytes())
    with Server(folder) as server:
        yield server


def inputs(x):
    return json.dumps({"inputs": {"x": x}})


def test_every_model_answers_its_generated_example(server, visit):
    console = visit(server)

    for model in server.get("/models").json()["models"]:
        reply = console.open(model["id"]).run()

        names = [spec["name"] for spec in model["outputs"]]
        expect(reply.locator("section > .output > .row > h3")).to_have_text(names)
    console.open("image")
    expect(console.role("textbox", "Request")).to_have_value(re.compile('"fill": 0.5'))


def test_bars_show_what_onnx_runtime_answers(server, visit):
    request = (ROOT / "examples/digits.json").read_bytes()
    x = np.float32(json.loads(request)["inputs"]["x"])
    [scores] = oracle(DIGITS.read_bytes(), {"x": x})["scores"]
    console = visit(server).open("digits")

    console.choose_file("seven.json", request)
    expect(console.role("textbox", "Request")).to_have_value(request.decode())
    reply = console.run()

    expect(reply.locator("tr:has(.top) th")).to_have_text("7")
    shown = numbers(reply.locator("td:last-child"))
    widths = np.array([bar.bounding_box()["width"] for bar in reply.locator(".mark").all()])
    assert shown == pytest.approx(scores, rel=1e-3)
    assert widths / widths.max() == pytest.approx(scores / scores.max(), abs=0.01)
    saved = json.loads(console.download().path().read_text())
    assert saved["outputs"]["scores"]["data"][0] == pytest.approx(scores, rel=1e-5)


def test_a_value_is_exact_or_else_marked_as_rounded(server, visit):
    values = [12345.5, 250049.5, 0.99996, 0.9999999, 1234567.5, -1.2345678e-7]

    reply = visit(server).open("float").run(inputs(values))

    shown = ["12345.5", "250049.5", "0.99996", "≈1.000", "≈1234568", "≈-1.235e-7"]
    expect(reply.locator("td:last-child")).to_have_text(shown)


def test_a_heat_map_shows_only_the_slice_asked_for_and_reads_a_tap(server, visit):
    console = visit(server, has_touch=True).open("float")
    reply = console.run(inputs(np.arange(32).reshape(2, 4, 4).tolist()))
    plane = reply.get_by_role("img")

    reply.get_by_label("Axis 0").fill("2")
    expect(reply).to_contain_text("Axis 0 takes a whole number from 0 to 1")
    expect(plane).to_have_count(0)
    reply.get_by_label("Axis 0").fill("1")
    box = plane.bounding_box()
    plane.tap(position={"x": box["width"] * 0.9, "y": box["height"] * 0.6})

    expect(reply).to_contain_text("[2, 3] = 27")


def test_a_sampled_heat_map_shows_where_its_one_nan_is(server, visit):
    x = np.zeros((4, 1024), np.float32)
    x[2, 701] = np.nan  # only the even columns are sampled
    np.save(npy := io.BytesIO(), x)
    console = visit(server).open("float")

    console.choose_file("x.npy", npy.getvalue())
    console.click("Run")

    console.shows("1 here, the first at [2, 701]")
    expect(console.page.locator(".ring")).to_be_visible()
    pixel = "(canvas) => [...canvas.getContext('2d').getImageData(350, 2, 1, 1).data]"
    assert console.page.locator(".plane canvas").evaluate(pixel) == [226, 64, 122, 255]


def test_an_edit_is_kept_and_a_reply_says_whose_it_is_and_when_it_no_longer_holds(server, visit):
    server.upload("edited", scale(2))
    console = visit(server, [404]).open("edited")
    editor, changed = console.role("textbox", "Request"), "The request has changed since"

    release = console.hold("**/predict", "POST")
    reply = console.run(inputs([[1]]))
    editor.fill(inputs([[5]]))
    release()
    expect(reply).to_contain_text(re.compile(rf"{changed}.*\[\[2]].*Version 1"))
    console.open("digits").open("edited")
    expect(editor).to_have_value(inputs([[5]]))

    console.hold("**/predict", "POST")
    console.run()
    expect(console.run(inputs([[7]])).locator("pre")).to_have_text("[[14]]")
    expect(reply).not_to_contain_text(changed)
    server.upload("edited", scale(3))
    expect(reply).to_contain_text("Version 1 gave this reply, and no longer serves")

    console.role("combobox", "Version").select_option("2")
    server.delete("/models/edited/versions/2")
    expect(console.page.locator("option:checked")).to_have_text("Version 2 (deleted)")


def test_the_best_of_many_negative_scores_has_the_longest_bar(server, visit):
    reply = visit(server).open("float").run(inputs([-1 - abs(at - 30) for at in range(100)]))

    expect(reply).to_contain_text("bars start at the least, -70")
    expect(reply.get_by_role("rowheader").first).to_have_text("30")
    widths = [bar.bounding_box()["width"] for bar in reply.locator(".mark").all()]
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > widths[-1]


def test_bars_have_the_models_labels_and_any_row_can_be_chosen(server, visit):
    rows = scikit.ROWS[:4]
    label, probabilities = oracle(scikit.forest(), {"x": rows}).values()

    reply = visit(server).open("forest").run(inputs(rows.tolist()))
    reply.get_by_label("Axis 0").fill("3")

    expect(reply.get_by_role("rowheader")).to_have_text(list(probabilities[3]))
    expect(reply.locator("tr:has(.top) th")).to_have_text(label[3])


def test_bars_have_the_labels_of_a_label_file_in_an_older_version_too(server, visit):
    labels = (ROOT / "examples/triton/labels.txt").read_text().split()

    console = visit(server).open("labelled")

    expect(console.run().get_by_role("rowheader")).to_have_text(labels)
    server.upload("labelled", DIGITS.read_bytes()).raise_for_status()
    console.role("combobox", "Version").select_option("1")
    expect(console.run()).to_contain_text("Version 1")
    expect(console.page.locator(".bars th")).to_have_text(labels)


def test_numpy_files_are_sent_and_a_heat_map_is_read_by_keyboard(server, visit):
    x = np.arange(3 * 32 * 32, dtype=np.float32).reshape(1, 3, 32, 32)
    np.save(npy := io.BytesIO(), x)
    console = visit(server).open("image")

    console.choose_file("x.npy", npy.getvalue())
    console.click("Run")
    console.page.get_by_label("Axis 1").fill("2")
    plane = console.page.get_by_role("img", name="Heat map of 32 × 32")  # noqa: RUF001
    for key in ("ArrowDown", "ArrowRight", "ArrowRight"):
        plane.press(key)

    console.shows(f"[1, 2] = {x[0, 2, 1, 2]:.0f}")
    lightness = plane.locator("canvas").evaluate(
        """(canvas) => [0, 15, 31].map((y) =>
            canvas.getContext("2d").getImageData(0, y, 1, 1).data.reduce((a, b) => a + b))"""
    )
    assert lightness[0] < lightness[1] < lightness[2]
    console.open("add").choose_file("ab.npz", npz(a=[[1.0, 2.0]], b=[[10.0, 20.0]]))
    console.click("Run")
    expect(console.page.locator(".bars td:last-child")).to_have_text(["11", "22"])


def test_a_mistake_is_shown_with_its_hint(server, visit):
    refused = server.predict("digits", {"x": [0] * 64}).json()
    console = visit(server, [400]).open("digits")

    reply = console.run(inputs([0] * 64))

    expect(reply.locator(".hint")).to_have_text(refused["hint"], ignore_case=True)
    expect(reply).to_contain_text("400 shape_mismatch")
    expect(console.run("{")).to_contain_text("400 invalid_request")
    console.click("Use the example")
    expect(console.role("textbox", "Request")).to_have_value(re.compile("0.5, 0.5"))


def test_unusual_values_are_shown_as_they_are(server, visit):
    console = visit(server)
    cases = [
        ("int64", [2**53 + 1, -(2**63)], ["9007199254740993", "-9223372036854775808"]),
        ("int64", 2**63 - 1, ["scalar", "9223372036854775807"]),
        ("float", ["NaN", "-Infinity", -2, 3], ["NaN", "-Infinity", "-2"]),
        ("float", [["NaN", 1], ["Infinity", 1]], ["NaN or infinity: 2"]),
        ("float", [["NaN"] * 2] * 2, ["NaN or infinity: 4"]),
        ("float", [*range(99), "NaN"], ["98", "The 10 largest of 100; 1 NaN"]),
        ("float", {"shape": [2, 0], "data": []}, ["[2, 0]", "Empty"]),
        ("float", {"shape": [1, 8, 6, 3], "fill": 1}, ["Axis 3 (0 to 2)"]),
        ("bool", [True, False], ["true", "false"]),
        ("string", ["雪", "12345678901234567890"], ['["雪", "12345678901234567890"]']),
        ("scalar", 2.5, ["scalar", "2.5"]),
        ("sequence", [[1.5], [2, 3]], ["sequence of 2", "y[0]", "1.5"]),
        ("sequence", [], ["sequence of 0"]),
        ("optional", None, ["absent"]),
    ]

    for model, x, texts in cases:
        reply = console.open(model).run(inputs(x))

        for text in texts:
            expect(reply).to_contain_text(text)
        for view in reply.get_by_role("group", name="View").get_by_role("button").all():
            view.click()
            expect(view).to_have_attribute("aria-pressed", "true")


def test_very_large_outputs_are_sampled_or_left_to_a_download(server, visit):
    console = visit(server).open("float")

    reply = console.run(inputs({"shape": [1500, 1500], "fill": 1}))

    expect(reply).to_contain_text("An even sample of 1,500")
    console.click("Values")
    expect(reply).to_contain_text("… 1498 more")
    console.run(inputs({"shape": [6_500_000], "fill": 0.12345678}))
    expect(reply).to_contain_text("too large to show")


def test_names_and_messages_stay_text_and_ids_are_escaped(server, visit):
    console = visit(server, [400]).open("digits")

    console.page.get_by_role("link", name=ODD_ID).click()

    expect(console.role("table", "Inputs")).to_have_text(f"x{MARKUP}string[n{MARKUP}]")
    expect(console.run(json.dumps({"inputs": [MARKUP]})).locator("pre")).to_contain_text(MARKUP)
    expect(console.run('{"inputs": {"wrong": ["a"]}}').locator(".bad")).to_contain_text(MARKUP)
    expect(console.role("figure", "Throughput")).to_contain_text(re.compile(r"\d requests/s"))
    expect(console.page.locator("img")).to_have_count(1)  # the logo
    assert console.page.title() == f"{ODD_ID} · Shapeserve"
