"""A table gets the answers of LightGBM and XGBoost themselves."""

import io
import json
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest

from shapeserve import Client
from tests.support.environments import environment, run
from tests.support.graphs import ROOT
from tests.support.server import Server
from tests.support.tables import predict

pytestmark = pytest.mark.real

XGBOOST = "xgboost-cpu==3.2.0" if sys.platform == "linux" else "xgboost==3.2.0"
PACKAGES = ["lightgbm==4.7.0", XGBOOST, "onnxmltools==1.16.0", "scikit-learn==1.9.1", "pandas"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    program = ROOT / "tests/real/programs/export_boosted_trees.py"
    run(environment("boosted-trees", [*PACKAGES, "packaging"]), program, folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize(
    ("library", "task"),
    [
        *product(["lightgbm", "xgboost"], ["binary", "classes", "regression"]),
        ("lightgbm", "categories"),
    ],
)
def test_every_way_in_gives_the_librarys_answers(server, folder, library, task):
    id, file = f"{library}_{task}", folder / "table.csv"
    frame, path = pd.read_csv(file), f"/models/{id}/predict"
    rows = json.loads(frame.to_json(orient="records", double_precision=15))
    as_csv = {"content-type": "text/csv", "accept": "text/csv"}

    def flat(records):
        cells = [[*record.values()] for record in records]
        return pd.DataFrame(
            [first, *(v for more in rest for v in (more.values() if type(more) is dict else more))]
            for first, *rest in cells
        )

    def post(rows):
        return server.post(path, json={"records": rows}).json()["records"]

    with Client(str(server.base_url)) as client:
        ways = {
            "records": flat(post(rows)),
            "one by one": flat(post([row])[0] for row in rows),
            "csv": pd.read_csv(
                io.StringIO(server.post(path, content=file.read_bytes(), headers=as_csv).text)
            ),
            "client": client.predict(id, frame),
            "offline": pd.read_csv(io.StringIO(predict(folder / f"{id}.onnx", file).stdout)),
        }

    first, *scores = json.loads((folder / "answers.txt").read_text())[id]
    for way, got in ways.items():
        assert [*got.iloc[:, 0]] == (first if scores else pytest.approx(first, abs=1e-5)), way
        if scores:
            np.testing.assert_allclose(got.iloc[:, 1:], scores[0], atol=1e-5, err_msg=way)
    assert server.info(id)["batching"]["enabled"]
