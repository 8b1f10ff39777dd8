"""Frames, files and outputs that could be read in two ways, of which one is wrong."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from shapeserve import Model, errors
from tests.support.graphs import graph
from tests.support.tables import json_lines, scored

pytestmark = pytest.mark.usefixtures("here")

FRAME = pd.DataFrame(np.float32([[1, 2, 3], [4, 0, 6]]), columns=[*"abc"])
ANSWERS = [{"y": row} for row in FRAME.to_numpy().tolist()]


def export(estimator, targets, **options):
    estimator.fit(FRAME.to_numpy(), targets)
    model = to_onnx(estimator, FRAME.to_numpy(), options={"zipmap": False} | options)
    Path("model.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("estimator", "targets", "options", "output"),
    [
        (RandomForestClassifier(2, random_state=0), [[0, 1], [1, 0]], {}, "probabilities"),
        (LogisticRegression(), [0, 1], {"output_class_labels": True}, "class_labels"),
    ],
)
def test_a_fixed_axis_that_is_as_long_as_the_table_is_not_its_rows(
    estimator, targets, options, output
):
    export(estimator, targets, **options)
    FRAME.to_csv("in.csv")

    with pytest.raises(errors.InvalidRequest, match=f"'{output}' has not one value for each row"):
        scored("model.onnx", "in.csv", "--batch-size", 2)


def test_a_row_whose_scores_are_nan_gets_no_label():
    export(LogisticRegression(), [0, 1])
    Path("in.csv").write_text("a,b,c\n1,2,3\n1,,3\n4,0,6")

    rows = scored("model.onnx", "in.csv", "--errors", "bad.jsonl")

    assert [row["label"] for row in rows] == [0, 1]
    [bad] = json_lines("bad.jsonl")
    assert bad["line"] == 3
    assert "'label' means nothing" in bad["error"]


def test_categories_that_are_numbers_are_taken_only_if_they_equal_their_codes():
    model, frame = Model().build("row.onnx"), FRAME.assign(c=pd.Categorical([1, 2]))
    frame.to_feather("in.feather")

    for read in lambda: model.predict(frame), lambda: scored("row.onnx", "in.feather"):
        with pytest.raises(errors.InvalidValue, match=r"column 'c'.*\.cat\.codes"):
            read()
    [y] = model.predict(FRAME.assign(c=pd.Categorical([1, 0])))
    assert y.numpy()[:, 2].tolist() == [1, 0]


def test_a_frames_named_index_is_no_feature():
    frame = FRAME.set_axis(pd.Index(["x", "y"], name="id"))
    frame.to_parquet("in.parquet")
    FRAME.set_index("c").to_parquet("narrow.parquet")

    assert scored("row.onnx", "in.parquet", "--keep", "id")[1] == {"id": "y"} | ANSWERS[1]
    with pytest.raises(errors.ShapeMismatch, match="the table has 2"):
        scored("row.onnx", "narrow.parquet")


def test_a_period_is_not_taken_for_its_number():
    FRAME.assign(c=pd.period_range("2020-01", periods=2, freq="M")).to_parquet("in.parquet")

    with pytest.raises(errors.InvalidRequest, match="'c' holds periods"):
        scored("row.onnx", "in.parquet")


def test_columns_that_an_exporter_numbered_are_not_matched_by_order():
    model = graph(
        "(float[N] age_30, float[N] age_301) => (float[N] y) { y = Sub(age_30, age_301) }"
    )
    Path("model.onnx").write_bytes(model)
    Path("in.csv").write_text("age>30,age<30\n1,0")

    with pytest.raises(errors.InvalidRequest, match=r"the model's names.*'age_30'.*'age_301'"):
        scored("model.onnx", "in.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_may_first_appear_far_down_in_json_lines(encoding):
    rows = [{"count": at, "code": "x" * 1000} for at in range(3000)]
    rows[1500] |= {"unit_price": 2.5, "note": "late"}
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding)

    got = scored("echo.onnx", "in.jsonl", "--keep", "note")

    assert [row["n"] for row in got] == [*range(3000)]
    assert [(row["price"], row["note"]) for row in got[1499:1501]] == [("NaN", None), (2.5, "late")]
