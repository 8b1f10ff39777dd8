"""The commands, on models whose batch is not on axis 0."""

import json

import pytest
from typer.testing import CliRunner

from shapeserve import errors
from shapeserve.cli.commands import commands
from tests.support.graphs import floats, graph, two_layers
from tests.support.server import folder_of, npz

MODELS = {
    "gru": two_layers("GRU"),
    "over_time": graph("(float[T, N] x) => (float[] y) { y = Softmax <axis = 0> (x) }"),
    "turned": graph(
        """(float[N, 2] x) => (float[] y, float[] same) {
            same = Neg(x)  y = Unsqueeze(same, first)
        }""",
        first=[0],
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, **MODELS))
    (tmp_path / "x.jsonl").write_text('{"x": [1, 2]}\n{"x": [3, 4]}\n')


def run(*arguments):
    return CliRunner().invoke(commands, arguments, catch_exceptions=False)


def scored(model, *more):
    result = run("predict", f"{model}.onnx", "x.jsonl", *more)
    return [
        [*map(float, line.split(","))] for line in result.stdout.splitlines()[1:]
    ], result.stderr


def test_profile_counts_and_repeats_rows_along_their_own_axes(tmp_path):
    (tmp_path / "x.npz").write_bytes(npz(h=floats(2, 5, 4), x=floats(5, 3, 3)))

    report = json.loads(run("profile", "gru.onnx", "--data", "x.npz", "--json").stdout)

    assert (report["rows"], report["why_unbatched"]) == (5, None)
    assert {"1", "2", "64"} <= report["rows_per_second"].keys()


def test_a_tables_rows_run_alone_if_axis_0_is_not_the_batch():
    rows, notes = scored("over_time")

    assert rows == [[1, 1], [1, 1]]
    assert "each row runs alone, unless you set --batch-size: the batch is on axis 1" in notes


def test_a_tables_rows_run_alone_for_an_output_with_its_batch_elsewhere():
    rows, notes = scored("turned")

    assert rows == [[-1, -2, -1, -2], [-3, -4, -3, -4]]
    assert "each row runs alone: the batch is on axis 1 of 'y'" in notes
    with pytest.raises(errors.InvalidRequest, match="cannot share a run"):
        scored("turned", "--batch-size", "2")
