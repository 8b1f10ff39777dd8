"""Train models/churn.onnx and write examples/customers.csv: `make churn`.

The customers are made up here, by a rule with some noise. No real person is among them.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

ROOT = Path(__file__).resolve().parent.parent
NUMBERS, TEXTS = ["age", "monthly_charge"], ["city", "plan"]
CITIES = {"Bergen": 0.3, "Oslo": -0.4, "Tromsø": 0.6, "Trondheim": 0.0}
PLANS = {"basic": 0.7, "family": -0.8, "premium": -0.2}


def make_customers(count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    customers = pd.DataFrame(
        {
            "id": [f"{number:03}" for number in range(1, count + 1)],
            "age": rng.integers(18, 80, count),
            "monthly_charge": rng.uniform(10, 120, count).round(2),
            "city": rng.choice([*CITIES], count),
            "plan": rng.choice([*PLANS], count),
        }
    )
    odds = (customers.monthly_charge - 70) / 20 - (customers.age - 45) / 20
    odds += customers.city.map(CITIES) + customers.plan.map(PLANS) + rng.logistic(size=count)
    customers["age"] = customers.age.astype("Int64").mask(rng.random(count) < 0.1)
    return customers, np.where(odds > 0, "leaves", "stays")


def train() -> Pipeline:
    customers, outcomes = make_customers(2000, seed=0)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore"), TEXTS),
    )
    return make_pipeline(columns, LogisticRegression()).fit(customers[NUMBERS + TEXTS], outcomes)


def main() -> None:
    pipeline = train()
    print(f"held-out accuracy: {pipeline.score(*make_customers(1000, seed=1)):.1%}")
    types = [(name, FloatTensorType([None, 1])) for name in NUMBERS]
    types += [(name, StringTensorType([None, 1])) for name in TEXTS]
    model = to_onnx(pipeline, initial_types=types, name="churn", target_opset=18)
    names = {"label": "best", "output_label": "label", "output_probability": "probability"}
    for node in model.graph.node:
        for tensors in node.input, node.output:
            tensors[:] = [names.get(name, name) for name in tensors]
    for output in model.graph.output:
        output.name = names[output.name]
    (ROOT / "models/churn.onnx").write_bytes(model.SerializeToString())
    make_customers(8, seed=2)[0].to_csv(ROOT / "examples/customers.csv", index=False)


if __name__ == "__main__":
    main()
