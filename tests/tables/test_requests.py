"""Tables at /predict, and frames in `Client` and `Model`."""

import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapeserve import Client, Model, errors
from tests.support.graphs import DIGITS, graph
from tests.support.server import Server, folder_of, output, refusal
from tests.support.tables import (
    CHURN,
    CUSTOMERS,
    ECHO,
    ROW,
    chances_of_leaving,
    customers,
    with_metadata,
)

CSV = {"content-type": "text/csv"}
ROWS = customers()
ROWS[1]["age"] = None
FRAME = pd.DataFrame(ROWS)
EXPECTED = pytest.approx(chances_of_leaving(ROWS))
LIMIT = 16 << 20
SUM = graph(
    "(float[N] a) => (float[N] y, float total) { y = Neg(a) total = ReduceSum <keepdims = 0> (a) }"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"churn": CHURN.read_bytes(), "echo": ECHO, "row": ROW, "sum": SUM, "wrong": ROW}
    models |= dict.fromkeys(("described", "named"), with_metadata(ROW, feature_names="a, b, c"))
    folder = folder_of(tmp_path_factory.mktemp("tables"), **models)
    (folder / "named.toml").write_text('columns = ["c", "b", "a"]\nlabels = ["p", "q%b", "r"]')
    (folder / "wrong.toml").write_text('columns = ["a", "b"]')
    with Server(folder, "--max-tensor-bytes", LIMIT) as server:
        yield server


def post(server, model, body=None, headers=None, query="", **fields):
    content = json.dumps(fields) if body is None else body
    return server.post(f"/models/{model}/predict{query}", content=content, headers=headers)


def records(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["records"]


def chances(reply):
    return [record["probability"]["leaves"] for record in records(reply)]


def saved(write, **options):
    write(file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(table, new=pa.ipc.new_stream, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new(file := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    return file.getvalue()


def parquet(table):
    return saved(lambda file: pq.write_table(table, file, compression="zstd"))


def test_records_get_a_record_each_with_scores_by_label(server):
    reply = server.post("/predict", json={"model": "churn", "records": ROWS})

    assert [*reply.json()] == ["model", "version", "records"]
    assert [*records(reply)[0]] == ["label", "probability"]
    assert chances(reply) == EXPECTED


def test_mlflows_forms_and_flat_lists_are_read(server):
    split = json.loads(FRAME.to_json(orient="split"))
    lists = {name: [row[name] for row in ROWS] for name in ROWS[0]}

    assert chances(post(server, "churn", dataframe_records=ROWS)) == EXPECTED
    assert chances(post(server, "churn", dataframe_split=split)) == EXPECTED
    for _ in range(3):  # the fast path learns from the second
        assert output(post(server, "churn", inputs=lists), "probability")[:, 0] == EXPECTED
    assert output(post(server, "named", inputs={"a": [1], "b": [2], "c": [3]})).tolist() == [
        [3, 2, 1]
    ]


POLARS = pl.DataFrame(ROWS).with_columns(pl.col("plan").cast(pl.Categorical))
FILES = {
    "csv": (FRAME.to_csv().encode(), CSV),
    "gzip": (gzip.compress(FRAME.to_csv().encode()), CSV),
    "charset": (FRAME.to_csv().encode("cp1252"), {"content-type": "text/csv; charset=cp1252"}),
    "json as csv": (json.dumps({"records": ROWS}, indent=1), CSV),
    "pandas' parquet": (FRAME.to_parquet(), None),
    "polars' parquet": (saved(POLARS.write_parquet), {"content-type": "application/x-parquet"}),
    "feather": (saved(FRAME.to_feather), None),
    "polars' file": (saved(POLARS.write_ipc, compression="zstd"), None),
    "polars' stream": (saved(POLARS.write_ipc_stream, compression="lz4"), None),
}


@pytest.mark.parametrize(("body", "headers"), FILES.values(), ids=FILES)
def test_a_file_is_read(server, body, headers):
    assert chances(post(server, "churn", body, headers)) == EXPECTED


@pytest.mark.parametrize(
    ("accept", "read"),
    [
        ("application/json;q=0.5, text/csv", pd.read_csv),
        ("application/vnd.apache.parquet", pd.read_parquet),
        (
            "application/vnd.apache.arrow.stream",
            lambda file: pa.ipc.open_stream(file).read_pandas(),
        ),
    ],
)
def test_accept_gets_a_file_with_a_column_for_each_label_or_index(server, accept, read):
    reply = post(server, "churn", headers={"accept": accept}, records=ROWS)
    indexed = post(server, "row", headers={"accept": accept}, inputs=[[1, 2, 3]])

    got = read(io.BytesIO(reply.content))
    assert [*got] == ["label", "probability.leaves", "probability.stays"]
    assert ([*got["probability.leaves"]], reply.headers["x-model-version"]) == (EXPECTED, "1")
    assert read(io.BytesIO(indexed.content)).to_dict("list") == {"y.0": [1], "y.1": [2], "y.2": [3]}


def test_csv_takes_options_in_the_query_and_reports_its_empty_rows(server):
    body = 'unit_price,count,code\n\n"1,234",1,=A1\n,,\n'
    error = refusal(post(server, "echo", body, CSV), 400, "invalid_value")
    reply = post(server, "echo", body, CSV | {"accept": "text/csv"}, "?thousands=comma")

    assert (error["line"], error["column"]) == (3, "unit_price")
    assert "?thousands=comma" in error["error"]
    assert (reply.text, reply.headers["x-empty-rows"]) == ("price,n,text\n1234,1,'=A1\n", "2")


def test_names_come_from_the_settings_or_the_metadata(server):
    row = {"a": 1, "b": 2, "c": 3}

    assert records(post(server, "described", records=[row])) == [{"y": [1, 2, 3]}]
    assert records(post(server, "named", records=[row])) == [{"y": {"p": 3, "q%b": 2, "r": 1}}]
    assert server.info("named")["inputs"][0]["columns"] == ["c", "b", "a"]
    assert "`columns` has 2 names for input 'x'" in server.info("wrong")["reason"]


def test_without_names_only_what_has_an_order_goes_by_position(server):
    by_position = [
        post(server, "row", "x,y,z\n1,2,3\n", CSV),
        post(server, "row", "1,2,3", {"content-type": "text/csv; header=absent"}),
        post(server, "row", dataframe_split={"data": [[1, 2, 3]]}),
        post(server, "row", records=[{"id": 7, "x": [1, 2, 3]}]),
        post(server, "row", pd.DataFrame([[1, 2, 3]], index=[9]).to_parquet()),
    ]

    assert [records(reply) for reply in by_position] == [[{"y": [1, 2, 3]}]] * 5
    error = refusal(post(server, "row", records=[{"a": 1, "b": 2, "c": 3}]), 400, "missing_input")
    assert "`columns`" in error["error"]


GOOD = {"unit_price": 1.5, "count": 1, "code": "a"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"records": [GOOD, GOOD | {"count": 1.5}]},
            "row 1, column 'count': int64 needs an integer",
        ),
        ({"records": [GOOD | {"unit_price": "1.5"}]}, "expected a number, got the text '1.5'"),
        ({"records": [GOOD | {"code": 7}]}, "row 0, column 'code': expected text, got 7"),
        ({"records": [GOOD | {"code": ["a"]}]}, "expected text, got ['a']"),
        ({"records": [GOOD | {"code": "\ud800"}]}, "valid UTF-8"),
        ({"records": [GOOD, {"code": "a"}]}, "row 1, column 'count': the value is missing"),
        ({"records": [{"price": 1, "count": 1, "code": "a"}]}, "did you mean 'price'?"),
        ({"records": []}, "no rows"),
        ({"records": GOOD}, "a list of objects"),
        ({"record": [GOOD]}, "did you mean 'records'?"),
        ({"records": [GOOD], "dataframe_records": [GOOD]}, "give one of"),
        ({"dataframe_split": {"columns": [*GOOD], "data": [[1, 1]]}}, "a list of 3 values"),
        ({"inputs": {"unit_price": [1], "count": [1, 2], "code": ["a"]}}, "'count' has 2 rows"),
        ({"body": "unit_price,count,code\n1,1,a"}, "for CSV, set the header Content-Type"),
        ({"body": "unit_price,count,code1,1,a", "headers": CSV}, "--data-binary"),
        ({"body": "a\n", "headers": CSV, "query": "?decimals=comma"}, "did you mean 'decimal'?"),
        ({"body": FRAME.to_parquet()[:-9]}, "cannot be read as Parquet"),
        ({"body": arrow(pa.Table.from_pylist([GOOD]))[:-20]}, "cannot be read as Arrow"),
        ({"body": pd.DataFrame([GOOD | {"count": pd.Timestamp(0)}]).to_parquet()}, "no timestamp"),
    ],
)
def test_a_mistake_is_explained(server, fields, cause):
    reply = post(server, "echo", **fields)

    assert (reply.status_code, cause in reply.json()["error"]) == (400, True), reply.text


def test_an_output_without_rows_must_be_left_out(server):
    rows = [{"a": 1}, {"a": 2}]

    assert refusal(post(server, "sum", records=rows), 400, "invalid_request")["tensor"] == "total"
    assert records(post(server, "sum", records=rows, outputs=["y"])) == [{"y": -1}, {"y": -2}]


def test_a_small_file_that_expands_past_the_limit_is_refused(server):
    count = LIMIT // 4096
    repeated = pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), ["a" * 8192])
    texts = pa.table({"unit_price": np.ones(count), "count": np.ones(count), "code": repeated})
    long = pa.table({"unit_price": [1], "count": [1], "code": ["a" * (LIMIT + 1)]})
    nulls = pa.table(dict.fromkeys(GOOD, pa.nulls(LIMIT)))
    plain = saved(lambda file: pq.write_table(texts, file, store_schema=False))
    bodies = [plain, arrow(texts), parquet(long), arrow(nulls)]
    bodies += [arrow(long, new, "zstd") for new in (pa.ipc.new_stream, pa.ipc.new_file)]

    for body in bodies:
        assert len(body) < LIMIT // 100
        refusal(post(server, "echo", body), 413, "too_large")


def test_a_long_table_keeps_its_order_and_its_row_numbers(server):
    rows = [GOOD | {"count": at} for at in range(50_000)]

    assert [record["n"] for record in records(post(server, "echo", records=rows))] == [
        *range(50_000)
    ]
    rows[40_000]["code"] = 1
    assert refusal(post(server, "echo", records=rows), 400, "invalid_value")["row"] == 40_000


CELLS = st.one_of(
    st.sampled_from(
        [None, True, 2, 2.0, 2.5, 1e300, 2**63, 2**70, "NaN", "a:b", '"', [1], {"a": 1}]
    ),
    st.floats(),
    st.integers(),
)


@settings(max_examples=100)
@given(st.sampled_from(["echo", "churn", "named"]), st.data())
def test_a_lone_record_is_answered_as_it_is_in_company(server, model, data):
    usual = {"id": "x", **{"echo": GOOD, "churn": ROWS[0], "named": dict.fromkeys("abc", 1)}[model]}
    record = usual | data.draw(st.dictionaries(st.sampled_from([*usual]), CELLS, max_size=2))
    post(server, model, records=[usual])

    alone, doubled = (post(server, model, records=[record] * count) for count in (1, 2))

    if alone.is_success:
        assert records(alone) * 2 == records(doubled)
    else:
        assert alone.json() == doubled.json()


def test_a_repeated_key_is_refused_in_a_request_like_earlier_ones(server):
    body = json.dumps({"records": [{"id": "a:b"} | GOOD]})
    for _ in range(3):
        assert records(post(server, "echo", body)) == [{"price": 1.5, "n": 1, "text": "a"}]

    twice = body.replace('"a:b"', "7").replace('"count"', '"count": 2, "count"')
    assert "twice" in refusal(post(server, "echo", twice), 400, "invalid_request")["error"]


FRAMES = {
    "pandas": FRAME.set_axis(FRAME.id),
    "nullable": FRAME.convert_dtypes().astype({"city": "category"}),
    "objects": FRAME.astype(object),
    "polars": POLARS,
    "arrow": POLARS.to_arrow(),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_the_client_and_the_library_take_a_frame(server, frame):
    with Client(str(server.base_url)) as client:
        got = client.predict("churn", frame)
        labels = client.predict("churn", frame, ["label"], version=1)
    _, scores = Model().build(CHURN).predict(frame)

    assert (type(got), labels.shape) == (type(frame), (len(ROWS), 1))
    assert np.asarray(got["probability.leaves"]) == EXPECTED
    assert [*getattr(got, "index", ())] == [*getattr(frame, "index", ())]
    assert scores.numpy()[:, 0] == EXPECTED


def test_a_frames_mistake_is_explained(server):
    with Client(str(server.base_url)) as client:
        with pytest.raises(errors.InvalidValue, match="column 'id' cannot be sent"):
            client.predict("churn", FRAME.assign(id=[1, "a"] * 4))
        for predict in lambda frame: client.predict("churn", frame), Model().build(CHURN).predict:
            with pytest.raises(errors.InvalidValue, match="row 0, column 'city': expected text"):
                predict(FRAME.assign(city=1))
            with pytest.raises(errors.MissingInput, match="missing column 'plan'"):
                predict(FRAME.drop(columns="plan"))


def test_a_frame_of_plain_numbers_is_still_one_array_to_the_library():
    model, pixels = Model().build(DIGITS), np.arange(128).reshape(2, 64) % 17

    np.testing.assert_array_equal(model.predict(pd.DataFrame(pixels))[0], model.predict(pixels)[0])


def test_without_the_extra_records_work_and_files_name_the_pip_command(tmp_path):
    code = f"""
import sys
sys.modules["pyarrow"] = None
from starlette.testclient import TestClient
from shapeserve import Settings, create_app
with TestClient(create_app(Settings(path={str(folder_of(tmp_path, echo=ECHO))!r}))) as client:
    while not client.get("/health/ready").is_success:
        pass
    print(client.post("/predict", json={{"records": [{GOOD}]}}).text)
    print(client.post("/predict", content="a\\n1", headers={CSV}).text)
from shapeserve.cli import main
sys.argv = ["shapeserve", "predict", {str(CHURN)!r}, {str(CUSTOMERS)!r}]
main()
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)

    answer, refused = ended.stdout.splitlines()
    assert '"records"' in answer
    assert ["pip install 'shapeserve[tables]'" in text for text in (refused, ended.stderr)] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("sent", "hint"),
    [
        ({"json": ROWS}, '{"records": [...]}'),
        ({"json": ROWS[0]}, '{"records": [...]}'),
        ({"files": {"file": ("in.csv", CUSTOMERS.read_bytes())}}, "a table as the body"),
    ],
    ids=["list", "record", "form"],
)
def test_a_likely_first_attempt_is_told_the_right_form(server, sent, hint):
    error = refusal(server.post("/models/churn/predict", **sent), 400, "invalid_request")

    assert hint in error["error"] + error.get("hint", "")
