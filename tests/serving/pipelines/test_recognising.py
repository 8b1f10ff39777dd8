"""Which settings files with no model file are pipelines."""

import subprocess

import pytest

from tests.support.graphs import scale
from tests.support.pipelines import chain, with_settings
from tests.support.server import SHAPESERVE, Server, folder_of, output

HANDLE = "def handle(request):\n    return 1"
STAGES = HANDLE + "\ndef preprocess(request):\n    return [[1]]"
OTHERS = {
    "train": "steps = 1000\nmodel = 'big'",
    "schedule": "steps = [100, 200]",
    "build": "[[steps]]\nrun = 'make'",
    "pyproject": "[[steps]]\nmodel = 'm'",
    "stages": 'hooks = "stages.py"',
}
MISTAKES = {
    "single": ('outputs = ["y"]\n[steps]\nmodel = "m"', "steps: Input should be a valid list"),
    "capital": ('outputs = ["y"]\n[[Steps]]\nmodel = "m"', "did you mean 'steps'"),
    "below": ('[[steps]]\nmodel = "m"\noutputs = ["y"]', "above the first [[steps]]"),
    "hook": ('hook = "handle.py"', "did you mean 'hooks'"),
    "state": ('hooks = "handle.py"\nstate.x = "y"', "[state], but no model file"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("recognising"), m=scale(2))
    (folder / "handle.py").write_text(HANDLE)
    (folder / "stages.py").write_text(STAGES)
    with_settings(folder_of(folder / "inner"), inner='hooks = "../handle.py"')
    with_settings(folder, **OTHERS, **{id: text for id, (text, _) in MISTAKES.items()})
    (folder / "windows.toml").write_text(chain("m").replace("\n", "\r\n"), "utf-16")
    return with_settings(folder, handled='hooks = "handle.py"', unknown=chain("none"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


def test_other_programs_files_are_left_alone(server):
    ids = {model["id"] for model in server.get("/models").json()["models"]}

    assert ids == {"m", "inner", "windows", "handled", "unknown", *MISTAKES}
    assert server.post("/models/inner/invoke").json() == 1
    assert output(server.predict("windows", [[1]])).item() == 2


@pytest.mark.parametrize("id", MISTAKES)
def test_a_file_that_is_meant_as_one_says_what_is_wrong_with_it(server, id):
    assert MISTAKES[id][1] in server.info(id)["reason"]


def test_a_handle_hook_can_be_given_a_model(serve, tmp_path):
    (tmp_path / "handle.py").write_text(HANDLE)
    server = serve(with_settings(tmp_path, m='hooks = "handle.py"'))

    assert server.upload("m", scale(2)).json()["version"] == "1"

    assert output(server.predict("m", [[1]])).item() == 2
    assert server.post("/models/m/invoke").json() == 1


def test_a_lone_files_neighbours_are_not_served(serve, folder, tmp_path):
    server = serve(folder / "m.onnx", "--state-dir", tmp_path)

    assert [model["id"] for model in server.get("/models").json()["models"]] == ["m"]


@pytest.mark.parametrize(
    ("command", "file", "why"),
    [
        ("serve", "unknown.toml", "serve its folder"),
        ("inspect", "unknown.toml", "only a server runs a pipeline"),
        ("inspect", "rows.csv", "name the model first"),
        ("prepare", "", "unknown model 'none'"),
    ],
)
def test_the_commands_say_what_they_cannot_do_with_one(folder, command, file, why):
    result = subprocess.run([*SHAPESERVE, command, folder / file], capture_output=True, text=True)

    assert result.returncode != 0
    assert why in result.stdout + result.stderr
