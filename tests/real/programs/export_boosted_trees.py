"""Write LightGBM and XGBoost models as ONNX, with a table and their own answers to it."""

import json
import sys
from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType

NAMES = ["age", "monthly charge", "tenure", "calls", "is_member"]


def with_categories(stem: Path, data: pd.DataFrame) -> list:
    rows = data[["age", "floor", "city"]].astype({"floor": "category", "city": "category"})
    estimator = lightgbm.LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1)
    estimator.fit(rows, ((data["floor"] == 2) | (data["city"] == "c")).astype(int))
    model = onnxmltools.convert_lightgbm(
        estimator, initial_types=[("x", FloatTensorType([None, 3]))]
    )
    stem.with_suffix(".onnx").write_bytes(model.SerializeToString())
    lines = [f"columns = {json.dumps([*rows])}", "[categories]"]
    lines += [f"{n} = {json.dumps(rows[n].cat.categories.tolist())}" for n in ("floor", "city")]
    stem.with_suffix(".toml").write_text("\n".join(lines))
    return [estimator.predict(rows).tolist(), estimator.predict_proba(rows).tolist()]


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(600, len(NAMES))).astype(np.float32), columns=NAMES)
    target = data["age"] + data["tenure"] * data["calls"]
    data = data.mask(rng.random(data.shape) < 0.1).assign(is_member=data["is_member"] > 0)
    classes, settings = np.digitize(target, [-0.5, 0.5]), {"n_estimators": 20, "n_jobs": 1}
    quiet = settings | {"verbose": -1}
    estimators = {
        "lightgbm_binary": (lightgbm.LGBMClassifier(**quiet), np.where(target > 0, "yes", "no")),
        "lightgbm_classes": (lightgbm.LGBMClassifier(**quiet), classes),
        "lightgbm_regression": (lightgbm.LGBMRegressor(**quiet), target),
        "xgboost_binary": (xgboost.XGBClassifier(**settings), classes // 2),
        "xgboost_classes": (xgboost.XGBClassifier(**settings), classes),
        "xgboost_regression": (xgboost.XGBRegressor(**settings), target),
    }
    answers, types = {}, [("input", FloatTensorType([None, len(NAMES)]))]
    for id, (estimator, wanted) in estimators.items():
        is_lightgbm = id.startswith("lightgbm")
        rows = data if is_lightgbm else data.to_numpy(np.float32)  # its exporter takes no names
        estimator.fit(rows[:400], wanted[:400])
        convert = onnxmltools.convert_lightgbm if is_lightgbm else onnxmltools.convert_xgboost
        model = convert(estimator, initial_types=types)
        if is_lightgbm:
            model.metadata_props.add(key="feature_names", value=json.dumps(estimator.feature_name_))
        else:
            (folder / f"{id}.toml").write_text(f"columns = {json.dumps(NAMES)}")
        (folder / f"{id}.onnx").write_bytes(model.SerializeToString())
        answers[id] = [estimator.predict(rows).tolist()]
        if hasattr(estimator, "predict_proba"):
            answers[id].append(estimator.predict_proba(rows).tolist())
    data["floor"], data["city"] = rng.integers(1, 5, len(data)), rng.choice([*"abcd"], len(data))
    answers["lightgbm_categories"] = with_categories(folder / "lightgbm_categories", data)
    data[data.columns[::-1]].to_csv(folder / "table.csv")
    (folder / "answers.txt").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
