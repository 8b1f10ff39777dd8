"""`shapeserve predict` on files of rows."""

import csv
import datetime
import gzip
import json
import os
import signal
import subprocess
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shapeserve import errors
from tests.support.graphs import graph
from tests.support.manual import example
from tests.support.server import SHAPESERVE, eventually, folder_of
from tests.support.tables import (
    CHURN,
    CUSTOMERS,
    ROW,
    chances_of_leaving,
    customers,
    json_lines,
    predict,
    scored,
    with_metadata,
)

pytestmark = pytest.mark.usefixtures("here")

HEAD = "unit_price,count,code\n"
SAVE = {
    "in.CSV": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "in.csv.gz": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "in.parquet": lambda rows, path: (
        pd.DataFrame(rows).astype({"city": "category"}).to_parquet(path)
    ),
    "polars.parquet": lambda rows, path: pl.DataFrame(rows).write_parquet(path),
    "in.feather": lambda rows, path: pl.DataFrame(rows).write_ipc(path, compression="lz4"),
    "in.jsonl": lambda rows, path: pl.DataFrame(rows).write_ndjson(path),
}
LOAD = {
    "out.csv": lambda path: pd.read_csv(path, dtype={"id": str}),
    "out.tsv": lambda path: pd.read_csv(path, dtype={"id": str}, sep="\t"),
    "out.parquet": pd.read_parquet,
    "out.jsonl": lambda path: pd.json_normalize(json_lines(path)),
}


def write_lines(path, *records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


@pytest.mark.parametrize("source", SAVE)
def test_each_format_is_read_and_written(source):
    rows = customers()
    rows[2]["age"] = None
    SAVE[source](rows, source)

    for out, load in LOAD.items():
        predict(CHURN, source, "-o", out, "--keep", "id")

        got = load(out)
        assert [*got] == ["id", "label", "probability.leaves", "probability.stays"]
        assert [*got["id"]] == [row["id"] for row in rows]
        assert [*got["probability.leaves"]] == pytest.approx(chances_of_leaving(rows))


def test_csv_is_read_from_a_pipe_and_printed():
    result = predict(CHURN, "-", "--keep", "id", "--output", "label", input=CUSTOMERS.read_bytes())

    assert result.stdout.splitlines()[:2] == ["id,label", "001,stays"]
    assert result.stderr == "scored 8 rows\n"


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_a_long_file_keeps_its_order(source):
    rows = np.arange(300_000)
    frame = pl.DataFrame({"id": rows, "unit_price": rows / 4, "count": -rows, "code": "a"})
    frame.write_csv(source) if source == "in.csv" else frame.write_parquet(source)

    predict("echo.onnx", source, "-o", "out.parquet", "--keep", "id")

    got = pl.read_parquet("out.parquet")
    for column in got["id"].cast(int), got["price"] * 4, -got["n"]:
        np.testing.assert_array_equal(column, rows)


def test_a_bad_row_stops_the_job_and_the_earlier_output_stands(here):
    Path("in.csv").write_text(HEAD + "1,1,a\n" * 40_000 + "1,x,a\n1\n")
    Path("out.csv").write_text("earlier")

    with pytest.raises(errors.InvalidValue, match=r"line 40002, column 'count'.*--errors"):
        predict("echo.onnx", "in.csv", "-o", "out.csv")

    assert Path("out.csv").read_text() == "earlier"
    assert not [*here.glob(".*")]


def test_every_row_is_scored_or_listed_or_counted():
    Path("in.csv").write_text(HEAD + "1,1,a\n1,x,b\n\n1,2\n3,3,c\n")

    result = predict("echo.onnx", "in.csv", "--keep", "code", "--errors", "bad.jsonl")

    assert result.stdout == "code,price,n,text\na,1,1,a\nc,3,3,c\n"
    assert [(row["line"], row["column"], row["content"]) for row in json_lines("bad.jsonl")] == [
        (3, "count", '{"unit_price":"1","count":"x","code":"b"}'),
        (5, None, "1,2"),
    ]
    assert "scored 2 rows; left out 2 bad rows, listed in bad.jsonl; skipped 1" in result.stderr


def test_the_errors_file_is_emptied_by_a_clean_run_and_kept_if_no_row_is_good():
    Path("in.csv").write_text(HEAD + "x,1,a\n")

    with pytest.raises(errors.InvalidRequest, match="no row could be scored"):
        predict("echo.onnx", "in.csv", "-o", "out.csv", "--errors", "bad.csv")
    assert (len(pd.read_csv("bad.csv")), Path("out.csv").exists()) == (1, False)

    predict(CHURN, CUSTOMERS, "--errors", "bad.csv")
    assert Path("bad.csv").read_text() == "line,column,error,content\n"


def test_a_row_that_the_graph_refuses_fails_alone(here):
    lookup = "(int64[N] i) => (float[N] y) <float[2] t = {5, 6}> { y = Gather(t, i) }"
    folder_of(here, lookup=graph(lookup))
    pl.DataFrame({"i": [0, 1, 7, 1]}).write_parquet("in.parquet")

    assert scored("lookup.onnx", "in.parquet", "--errors", "bad.csv") == [
        {"y": y} for y in (5, 6, 6)
    ]
    assert pd.read_csv("bad.csv")["row"].tolist() == [2]


def test_json_lines_may_be_sparse_but_not_misspelt_or_broken():
    good = {"unit_price": 1, "count": 1, "code": "a"}
    write_lines("in.jsonl", good, {"count": 2}, {"count": 3, "Code": "c"}, [1], good | {"code": 7})
    with open("in.jsonl", "a") as file:
        file.write('\n{"count": 1, "count": 2}\n{"count": ')

    got = scored("echo.onnx", "in.jsonl", "--errors", "bad.jsonl")

    assert got == [{"price": 1, "n": 1, "text": "a"}, {"price": "NaN", "n": 2, "text": ""}]
    causes = {3: "'Code' instead", 4: "one object", 5: "as text", 7: "twice", 8: "not valid JSON"}
    bad = {row["line"]: row["error"] for row in json_lines("bad.jsonl")}
    assert bad.keys() == causes.keys()
    assert all(cause in bad[line] for line, cause in causes.items())


def test_text_that_is_written_into_csv_cannot_run_as_a_formula():
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "-3.5", "a=b", 'say "a,b"']
    write_lines("in.jsonl", *({"unit_price": -1, "count": 1, "code": t, "=id": t} for t in texts))

    predict("echo.onnx", "in.jsonl", "-o", "out.csv", "--keep", "=id")

    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    safe = [f"'{text}" for text in texts[:6]] + texts[6:]
    assert header[0] == "'=id"
    assert rows == [[text, "-1", "1", text] for text in safe]


def test_kept_columns_keep_their_types_and_never_hide_an_output():
    kept = {"day": [datetime.date(2024, 1, 31)], "sum": [Decimal("1.50")], "tags": [["a"]]}
    pq.write_table(pa.table({"x": [[1.0, 2.0, 3.0]], "y": [2**60 + 1], **kept}), "in.parquet")
    flags = [word for name in ("y", *kept) for word in ("--keep", name)]

    predict("row.onnx", "in.parquet", "-o", "out.parquet", *flags)

    outputs = {"y.0": [1], "y.1": [2], "y.2": [3]}
    assert pq.read_table("out.parquet").to_pydict() == {"input.y": [2**60 + 1], **kept, **outputs}
    assert scored("row.onnx", "in.parquet", *flags) == [
        {"input.y": 2**60 + 1, "day": "2024-01-31", "sum": "1.50", "tags": ["a"], "y": [1, 2, 3]}
    ]
    printed = predict("row.onnx", "in.parquet", *flags).stdout.splitlines()
    assert [*csv.reader(printed)][1][:4] == [str(2**60 + 1), "2024-01-31", "1.50", '["a"]']


def test_names_and_labels_come_from_the_settings_file_before_the_metadata(here):
    folder_of(here / "named/1", model=with_metadata(ROW, feature_names='["a", "b", "c"]'))
    Path("in.csv").write_text("c,id,b,a\n3,0,2,1\n")
    assert scored("named", "in.csv") == [{"y": [1, 2, 3]}]

    Path("named.toml").write_text('columns = ["c", "b", "a"]\nlabels = ["p", "q", "p"]')
    assert scored("named", "in.csv") == [{"y": {"p#0": 3, "q": 2, "p#2": 1}}]


def test_a_model_that_mixes_rows_gets_one_at_a_time(here):
    mixing = "(float[N, 1] a) => (float[N, 1] y) { y = Softmax <axis = 0> (a) }"
    folder_of(here, mixing=graph(mixing), one=graph("(float[1] a) => (float[1] y) { y = Neg(a) }"))
    Path("in.csv").write_text("a\n1\n1\n")

    assert scored("mixing.onnx", "in.csv") == [{"y": 1}] * 2
    assert scored("mixing.onnx", "in.csv", "--batch-size", 2) == [{"y": 0.5}] * 2
    assert scored("one.onnx", "in.csv", "--batch-size", 2) == [{"y": -1}] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.csv", "-o", "in.csv"], "names that file twice"),
        (["in.csv", "-o", "out.xlsx"], "writes no .xlsx files"),
        (["in.csv", "--keep", "cod"], "no column 'cod' to keep; did you mean 'code'"),
        (["in.csv", "--encoding", "hex"], "unknown encoding"),
        (["in.csv", "--text", "code"], "takes no --text"),
        (["absent.csv"], "cannot read 'absent.csv'"),
        (["cut.csv.gz"], "cannot read 'cut.csv.gz'"),
        (["in.parquet"], "cannot be read as Parquet"),
        (["in.npz", "--keep", "id"], "holds tensors"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, cause):
    for name in "in.csv", "in.parquet":
        Path(name).write_text(HEAD + "1,1,a\n")
    Path("cut.csv.gz").write_bytes(gzip.compress(HEAD.encode() * 9)[:-12])

    with pytest.raises(errors.InvalidRequest, match=cause):
        predict("echo.onnx", *arguments)


def test_a_job_that_is_stopped_leaves_nothing_behind(here):
    os.mkfifo("in.csv")
    before = {*here.iterdir()}

    with subprocess.Popen([*SHAPESERVE, "predict", "echo.onnx", "in.csv", "-o", "out.csv"]) as job:
        eventually(lambda: {*here.iterdir()} != before)
        with open("in.csv", "w"):
            job.send_signal(signal.SIGTERM)
            assert job.wait(30) == 128 + signal.SIGTERM

    assert {*here.iterdir()} == before


def test_the_manuals_settings_name_the_columns():
    Path("row.toml").write_text(example("docs/tables.md", "columns ="))
    write_lines("in.jsonl", {"tenure": 3, "age": 1, "income": 2})

    assert scored("row.onnx", "in.jsonl") == [{"y": [1, 2, 3]}]
