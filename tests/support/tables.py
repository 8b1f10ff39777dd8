"""The shipped table model, a model that shows what it was given, and `shapeserve predict`."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from typer.testing import CliRunner

from shapeserve.cli.commands import commands
from tests.support.graphs import ROOT, graph

CHURN, CUSTOMERS = ROOT / "models/churn.onnx", ROOT / "examples/customers.csv"
ECHO = graph(
    """(double[N, 1] unit_price, int64[N, 1] count, string[N, 1] code)
    => (double[N, 1] price, int64[N, 1] n, string[N, 1] text)
    { price = Identity(unit_price) n = Identity(count) text = Identity(code) }"""
)
ROW = graph("(float[N, 3] x) => (float[N, 3] y) { y = Identity(x) }")


def with_metadata(model, **entries):
    parsed = onnx.load_from_string(model)
    onnx.helper.set_model_props(parsed, entries)
    return parsed.SerializeToString()


def customers():
    """The example's rows, as records."""
    rows = csv.DictReader(io.StringIO(CUSTOMERS.read_text("utf-8")))
    return [
        row | {name: float(row[name]) if row[name] else None for name in ("age", "monthly_charge")}
        for row in rows
    ]


def chances_of_leaving(records):
    """As ONNX Runtime gives them."""
    kinds = {"age": np.float32, "monthly_charge": np.float32, "city": object, "plan": object}
    feeds = {name: np.array([[row[name]] for row in records], kind) for name, kind in kinds.items()}
    return [row["leaves"] for row in ort.InferenceSession(CHURN).run(["probability"], feeds)[0]]


def predict(*arguments, input=None):
    arguments = ["predict", *map(str, arguments)]
    result = CliRunner().invoke(commands, arguments, input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def scored(*arguments):
    """The records that the command writes."""
    predict(*arguments, "-o", "scored.jsonl")
    return json_lines("scored.jsonl")


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
