"""A table gets the answers of the scikit-learn estimator that its model was exported from."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from shapeserve import Client, Model
from tests.support.server import Server, folder_of, refusal
from tests.support.tables import predict

RNG, COUNT = np.random.default_rng(0), 120
WORDS = ["late", "parcel", "great", "service", "refund", "thanks"]
DATA = pd.DataFrame(
    {
        "age": RNG.integers(18, 80, COUNT),
        "charge ($)": np.float32(np.where(RNG.random(COUNT) < 0.2, np.nan, RNG.normal(size=COUNT))),
        "2nd city": RNG.choice(["Oslo", "NA", "007", "Tromsø"], COUNT),
        "plan-type": pd.Series(RNG.choice(["basic", "family", None], COUNT), dtype="str"),
        "région": pd.Series(RNG.choice(["north", "south", None], COUNT), dtype="str"),
        "note": [" ".join(RNG.choice(WORDS, 3)) for _ in range(COUNT)],
    }
).assign(age=lambda data: np.float32(data.age))
CLASSES = RNG.choice(["ash", "elm", "oak"], COUNT)
NUMBERS = make_pipeline(SimpleImputer(), StandardScaler()), ["age", "charge ($)"]


def imputed(marker):
    imputer = SimpleImputer(missing_values=marker, strategy="most_frequent")
    return make_pipeline(imputer, OneHotEncoder(sparse_output=False))


def pipeline(estimator, *steps):
    return make_pipeline(make_column_transformer(*steps, sparse_threshold=0), estimator)


# In float32, a scaler moves some values across a tree's thresholds. That is the export's doing.
UNSCALED = SimpleImputer(), NUMBERS[1]
OPEN = OneHotEncoder(handle_unknown="ignore")
# Each estimator, the columns that it takes, and how it is given missing text, by column.
CASES = {
    "one_hot": (
        pipeline(LogisticRegression(), NUMBERS, (OneHotEncoder(), ["2nd city"])),
        ["2nd city"],
        {},
    ),
    "markers": (
        pipeline(
            LogisticRegression(), NUMBERS, (imputed("?"), ["plan-type"]), (imputed(""), ["région"])
        ),
        ["plan-type", "région"],
        {"plan-type": "?", "région": ""},
    ),
    "shared_marker": (
        pipeline(Ridge(), NUMBERS, (imputed("missing"), ["plan-type", "région"])),
        ["plan-type", "région"],
        {"plan-type": "missing", "région": "missing"},
    ),
    "missing_category": (
        pipeline(LogisticRegression(), NUMBERS, (OPEN, ["2nd city", "plan-type"])),
        ["2nd city", "plan-type"],
        {},
    ),
    "tf_idf": (pipeline(LogisticRegression(), NUMBERS, (TfidfVectorizer(), "note")), ["note"], {}),
    "forest": (
        pipeline(
            RandomForestClassifier(9, random_state=0), UNSCALED, (OrdinalEncoder(), ["2nd city"])
        ),
        ["2nd city"],
        {},
    ),
    "boosting": (pipeline(GradientBoostingRegressor(n_estimators=9), UNSCALED), [], {}),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The folder, and each model's answers. `forest` has no ZipMap."""
    folder, answers = tmp_path_factory.mktemp("estimators"), {}
    for id, (estimator, texts, markers) in CASES.items():
        data = DATA[NUMBERS[1] + texts].fillna(markers)
        is_classifier = hasattr(estimator, "predict_proba")
        estimator.fit(data, CLASSES if is_classifier else np.arange(COUNT) / COUNT)
        answer = estimator.predict_proba if is_classifier else estimator.predict
        answers[id] = answer(data).reshape(COUNT, -1)
        options = {"zipmap": False} if id == "forest" else None
        model = to_onnx(estimator, data.dropna(), options=options)
        folder_of(folder, **{id: model.SerializeToString()})
    return folder, answers


@pytest.fixture(scope="module")
def server(exports):
    with Server(exports[0]) as server:
        yield server


def last_output(record):
    value = [*record.values()][-1]
    return np.ravel([*value.values()] if isinstance(value, dict) else value)


@pytest.mark.parametrize("id", CASES)
def test_every_way_in_gives_the_estimators_answers(server, exports, id, tmp_path):
    folder, answers = exports
    path, rows = f"/models/{id}/predict", json.loads(DATA.to_json(orient="records"))
    DATA.to_csv(file := tmp_path / "in.csv", sep=";", decimal=",")

    def over_http(**request):
        reply = server.post(path, **request)
        assert reply.is_success, reply.text
        return [last_output(record) for record in reply.json()["records"]]

    with Client(str(server.base_url)) as client:
        ways = {
            "records": over_http(json={"records": rows}),
            "one by one": [over_http(json={"records": [row]})[0] for row in rows],
            "csv": over_http(content=DATA.to_csv(), headers={"content-type": "text/csv"}),
            "parquet": over_http(content=DATA.to_parquet()),
            "client": client.predict(id, DATA).select_dtypes("number"),
            "library": Model().build(folder / f"{id}.onnx").predict(DATA)[-1].numpy(),
        }
    printed = predict(folder / f"{id}.onnx", file)
    ways["offline"] = pd.read_csv(io.StringIO(printed.stdout)).select_dtypes("number")

    for way, got in ways.items():
        np.testing.assert_allclose(got, answers[id], atol=1e-5, err_msg=way)
    assert "alone" not in printed.stderr


@pytest.mark.parametrize(("other", "status"), [("Low", 400), ("low", 200)])
def test_none_is_the_missing_category_only_where_it_cannot_be_a_word(server, other, status):
    data = pd.DataFrame({"level": [other, None]}, dtype=object)
    estimator = pipeline(LogisticRegression(), (OPEN, ["level"])).fit(data, [0, 1])
    server.upload(id := f"level{status}", to_onnx(estimator, data[:1]).SerializeToString())

    *known, missing = (
        server.post(f"/models/{id}/predict", json={"records": [{"level": level}]})
        for level in ("None", "None", None)
    )

    assert last_output(known[1].json()["records"][0]) == pytest.approx(
        estimator.predict_proba(data)[1]
    )
    assert missing.status_code == status
    assert missing.text == known[1].text or "give the text 'None'" in missing.text


def test_a_category_that_the_estimator_would_refuse_is_named(server):
    row = {"age": 30, "charge ($)": 1, "2nd city": "Oslo"}
    for _ in range(2):
        assert server.post("/models/one_hot/predict", json={"records": [row]}).is_success

    reply = server.post("/models/one_hot/predict", json={"records": [row | {"2nd city": "Olso"}]})

    error = refusal(reply, 400, "invalid_value")
    assert (error["row"], error["column"]) == (0, "2nd city")
    assert "did you mean 'Oslo'?" in error["error"]
