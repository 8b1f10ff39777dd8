"""Trees that split by a category's code, as those of LightGBM and XGBoost do."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from shapeserve import Model, errors
from tests.support.graphs import graph, oracle
from tests.support.manual import example
from tests.support.server import folder_of, output, refusal
from tests.support.tables import scored

pytestmark = pytest.mark.usefixtures("here")


def stumps(mode):
    """Adds 1, 10 and 100 for the columns that are 1."""
    modes = json.dumps([mode, "LEAF", "LEAF"] * 3)
    return graph(f"""(float[N, 3] x) => (float[N, 1] y) {{
        same = Cast <to = 1> (x)
        y = ai.onnx.ml.TreeEnsembleRegressor <
            n_targets = 1, nodes_modes = {modes}, nodes_values = {[1.0, 0.0, 0.0] * 3},
            nodes_treeids = [0, 0, 0, 1, 1, 1, 2, 2, 2], nodes_nodeids = {[0, 1, 2] * 3},
            nodes_featureids = [0, 0, 0, 1, 0, 0, 2, 0, 0],
            nodes_truenodeids = {[1, 0, 0] * 3}, nodes_falsenodeids = {[2, 0, 0] * 3},
            target_treeids = [0, 1, 2], target_nodeids = [1, 1, 1], target_ids = [0, 0, 0],
            target_weights = [1.0, 10.0, 100.0]> (same) }}""")


TREES = stumps("BRANCH_EQ")
COLUMNS = 'columns = ["city", "floor", "region"]\n'
SETTINGS = COLUMNS + example("docs/tables.md", "[categories]")
FRAME = pd.DataFrame({"city": ["Oslo", "Bergen", None], "floor": [1, 2, 5], "region": [0, 1, 1]})
CODES = np.float32([[1, 0, 0], [0, 1, 1], [np.nan, 2, 1]])
EXPECTED = [{"y": y} for [y] in oracle(TREES, {"x": CODES})["y"].tolist()]


def offline(settings, file="in.csv"):
    folder_of(Path(), m=TREES)
    Path("m.toml").write_text(settings)
    return scored("m.onnx", file)


def test_listed_categories_become_their_codes_in_each_kind_of_file():
    FRAME.to_csv("in.csv", sep=";")
    FRAME.astype({"city": "category", "floor": "category"}).to_feather("in.feather")
    FRAME.to_json("in.jsonl", orient="records", lines=True)
    by_position = SETTINGS.removeprefix(COLUMNS)
    for at, name in enumerate(FRAME):
        by_position = by_position.replace(name, str(at))

    assert [row["y"] for row in EXPECTED] == [1, 110, 100]
    for file in "in.csv", "in.feather", "in.jsonl":
        assert offline(SETTINGS, file) == EXPECTED
    assert offline(by_position) == EXPECTED


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (COLUMNS, r"columns 'city', 'floor', 'region'.*\[categories\]"),
        ("", "columns '0', '1', '2'"),
        (SETTINGS.replace('region = "codes"', ""), "columns 'region',"),
        (SETTINGS.replace("Oslo", "Osloe"), "line 2, column 'city'.*did you mean 'Osloe'"),
        (SETTINGS.replace("5]", "6]"), "line 4, column 'floor'.*no category 5"),
        (SETTINGS.replace("5]", "2]"), "each one of 'floor' once"),
        (SETTINGS.replace("region =", "regoin ="), "did you mean 'region'"),
        (SETTINGS.replace('"codes"', "true"), 'or "codes"'),
    ],
)
def test_a_category_is_never_taken_for_its_code(settings, cause):
    FRAME.to_csv("in.csv")

    with pytest.raises(errors.ShapeserveError, match=cause):
        offline(settings)


def test_records_need_the_categories_and_tensors_do_not(serve, here):
    folder_of(here, listed=TREES, bare=TREES, ordered=stumps("BRANCH_LEQ"))
    for id, settings in ("listed", SETTINGS), ("bare", COLUMNS):
        (here / f"{id}.toml").write_text(settings)
    server, rows = serve(here), json.loads(FRAME.to_json(orient="records"))

    def post(id, row):
        return server.post(f"/models/{id}/predict", json={"records": [row]})

    assert [post("listed", row).json()["records"][0] for row in rows * 2] == EXPECTED * 2
    assert refusal(post("bare", rows[0]), 400, "invalid_request")["column"] == "city"
    assert output(server.predict("bare", CODES[:1].tolist())).item() == 1
    assert (
        "[categories]" in refusal(server.upload("ordered", TREES), 409, "breaking_change")["error"]
    )
    with pytest.raises(errors.InvalidRequest, match="give an array"):
        Model().build(TREES).predict(pd.DataFrame(CODES))
