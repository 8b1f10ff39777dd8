"""Trying a model with texts, a photo or a table, and copying the request as code."""

import csv
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import photos, tables, text_models
from tests.support.console import numbers
from tests.support.graphs import scale
from tests.support.server import Server, folder_of
from tests.support.text_models import text_of

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
TEXTS = [text_of(4), text_of(6), f"w1 {MARKUP}"]
PHOTO = photos.saved(photos.noise())
PHONE = {"viewport": {"width": 320, "height": 640}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"churn": tables.CHURN.read_bytes(), "echo": tables.ECHO, "scale": scale(2)}
    folder = folder_of(tmp_path_factory.mktemp("tasks"), **models)
    text_models.write(folder / "embed", text_models.embedder())
    text_models.write(folder / "rerank", text_models.classifier("LABEL_0"))
    text_models.write(folder / "mood", text_models.classifier("sad", MARKUP, "calm"))
    files = {"config": photos.CLASSIFIER, "preprocessor_config": photos.VIT}
    photos.add_model(folder, "pets", photos.scorer(), **files)
    photos.add_model(folder, "pixels", photos.ANY_SIZE, preprocessor_config=photos.VIT)
    with Server(folder) as server:
        yield server


def try_texts(console, texts):
    console.page.get_by_label("Texts, one on each line").fill("\n\n".join(texts))
    console.page.keyboard.press("Control+Enter")
    return console.role("region", "Reply")


def assert_fits_and_has_no_markup(console):
    assert not console.is_wider_than_the_screen()
    expect(console.page.locator("main img")).to_have_count(0)


def downloaded_rows(console):
    return list(csv.DictReader(io.StringIO(console.download().path().read_text("utf-8"))))


def test_each_model_opens_in_its_own_terms(server, visit):
    console = visit(server)
    first = {"embed": "Text", "pets": "Photo", "churn": "Table", "scale": "Predict"}

    for id, tab in first.items():
        console.page.goto(f"{console.root}/ui#model={id}")

        expect(console.page.get_by_role("tab", selected=True)).to_have_text(tab)


def test_sentences_give_a_similarity_map(server, visit):
    vectors = np.array(server.post("/models/embed/embed", json={"inputs": TEXTS}).json())
    console = visit(server, [400], **PHONE).open("embed", "text")

    reply = try_texts(console, TEXTS)

    expect(reply.get_by_role("rowheader")).to_contain_text(TEXTS)
    cosines = (vectors @ vectors.T).ravel()
    assert numbers(reply.get_by_role("cell")) == pytest.approx(cosines, abs=0.0051)
    assert_fits_and_has_no_markup(console)

    many = [text_of(5, seed) for seed in range(20)]
    try_texts(console, many).get_by_role("img").press("ArrowDown")
    expect(reply).to_contain_text(f"“{many[1]}” and “{many[0]}”")
    expect(try_texts(console, [text_of(40)])).to_contain_text("400 ")
    console.page.get_by_label("Cut what is longer than 32 tokens").check()
    expect(try_texts(console, [text_of(40)])).to_contain_text("Add a second text")
    expect(try_texts(console, [" "])).to_contain_text("There is no text")


def test_a_query_and_sentences_give_a_ranking(server, visit):
    texts = [*TEXTS, text_of(40)]
    ranked = server.post("/models/rerank/rerank", json={"query": "w2", "texts": texts}).json()
    console = visit(server, **PHONE).open("rerank", "text")

    console.role("textbox", "Query").fill("w2")
    reply = try_texts(console, texts)

    expect(reply.locator("th bdi")).to_have_text([texts[each["index"]] for each in ranked])
    scores = [each["score"] for each in ranked]
    assert numbers(reply.locator("td:last-child")) == pytest.approx(scores, rel=1e-3)
    expect(reply.locator("th:has(em) bdi")).to_have_text(texts[-1])
    assert_fits_and_has_no_markup(console)


def test_sentences_and_pairs_give_labels(server, visit):
    console = visit(server, **PHONE).open("mood", "text")

    for second, inputs in ("", TEXTS), ("w9", [[text, "w9"] for text in TEXTS]):
        results = server.post("/models/mood/classify", json={"inputs": inputs}).json()["results"]
        console.page.get_by_label("A second text").fill(second)
        reply = try_texts(console, TEXTS)

        expect(reply.locator("li p")).to_have_text(np.ravel(inputs).tolist())
        labels, scores = zip(*(each.values() for row in results for each in row), strict=True)
        expect(reply.get_by_role("rowheader")).to_have_text(labels)
        assert numbers(reply.locator("td:last-child")) == pytest.approx(scores, rel=1e-3)
    assert_fits_and_has_no_markup(console)


def test_a_photo_gives_labels_beside_it(server, visit):
    [best] = photos.send(server, "pets/classify", PHOTO).json()["results"]
    console = visit(server, [400]).open("pets", "photo")
    reply, photo = console.role("region", "Reply"), console.role("img", "The chosen photo")

    console.choose_file("pet.png", PHOTO, "image/png")

    expect(reply.get_by_role("rowheader")).to_have_text([each["label"] for each in best])
    expect(reply).to_contain_text("The best 5 of 7 labels")
    expect(photo).to_have_js_property("naturalWidth", 50)
    assert photo.bounding_box()["x"] + 50 < reply.bounding_box()["x"]
    console.choose_file("notes.png", b"no photo", "image/png")
    expect(reply).to_contain_text("400 ")
    console.shows("The browser cannot show this file")
    console.open("pixels", "photo").choose_file("pet.png", PHOTO, "image/png")
    expect(reply).to_contain_text("float32 [1, 3, 16, 16]")


def test_a_csv_gives_a_scored_table_to_download(server, visit):
    console = visit(server, **PHONE).open("churn", "table")
    expect(console.role("textbox", "CSV")).to_have_value("age,monthly_charge,city,plan\n")

    console.choose_file("customers.csv", tables.CUSTOMERS.read_bytes())
    console.click("Run")

    console.shows("8 rows scored")
    assert console.download().suggested_filename == "customers-scored.csv"
    rows, customers = downloaded_rows(console), tables.customers()
    assert [(row["id"], row["city"]) for row in rows] == [(c["id"], c["city"]) for c in customers]
    chances = [float(row["probability.leaves"]) for row in rows]
    assert chances == pytest.approx(tables.chances_of_leaving(customers))
    assert_fits_and_has_no_markup(console)


def test_a_tables_own_cells_are_kept_only_beside_their_own_scores(server, visit):
    console = visit(server).open("echo", "table")
    lines = ["unit_price;count;code;n", '1,5;1;"a;""b""\nc";=1+1', ";;;", f"2,5;2;{MARKUP};-3"]

    def score(text, told, options=""):
        console.role("textbox", "CSV").fill(text)
        console.page.get_by_label("Options").fill(options)
        console.click("Run")
        console.shows(told)
        return downloaded_rows(console)

    rows = score("\n".join(lines), "1 empty row skipped", "decimal=comma")
    assert [row["text"] for row in rows] == [row["code"] for row in rows] == ['a;"b"\nc', MARKUP]
    assert [(row["n"], row["input.n"]) for row in rows] == [("1", "'=1+1"), ("2", "-3")]
    assert_fits_and_has_no_markup(console)
    rows = score("Report,for,May\nunit_price,count,code\n1.5,1,a", "These are only the scores")
    assert rows == [{"price": "1.5", "n": "1", "text": "a"}]


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_a_copied_request_gets_the_reply_that_the_page_got(server, visit, tmp_path, language):
    console = visit(server, permissions=["clipboard-read", "clipboard-write"])
    program = ["bash"] if language == "curl" else [sys.executable]

    def assert_alike(saved_as=None):
        console.click("Run")
        shown = console.download().path().read_text("utf-8")
        console.click(f"Copy as {language}")
        console.shows("Copied.")
        code = console.page.evaluate("navigator.clipboard.readText()")
        ran = subprocess.run(program, input=code, cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        if saved_as:
            assert shown.startswith((tmp_path / saved_as).read_text().partition("\n")[0])
        else:
            assert json.loads(ran.stdout) == json.loads(shown)

    console.open("embed", "text").page.get_by_label("Texts").fill('it\'s $HOME `w1`\n"雪" \\ w2!')
    assert_alike()
    console.open("echo", "predict").run(
        """{"inputs": {"unit_price": [[1]],\n"count": [[9007199254740993]], "code": [["'\\n"]]}}"""
    )
    assert_alike()
    console.open("scale").run(json.dumps({"inputs": [[1.25] * 25_000]}))
    assert_alike()
    (tmp_path / (name := "-it's a; pet.png")).write_bytes(PHOTO)
    console.open("pets", "photo").choose_file(name, PHOTO, "image/png")
    assert_alike()
    console.open("echo", "table").role("textbox", "CSV").fill("unit_price,count,code\n1,2,'''")
    assert_alike("echo-scored.csv")
    assert re.fullmatch(
        r"""price,n,text\n1,2,"?'''"?\n""", (tmp_path / "echo-scored.csv").read_text()
    )


def test_a_request_is_left_selected_if_there_is_no_clipboard(server, visit):
    console = visit(server)
    console.page.add_init_script("delete Navigator.prototype.clipboard")

    console.open("embed", "text").click("Copy as curl")

    console.shows("selected for you to copy")
    assert console.page.evaluate("String(getSelection())").startswith("curl ")
