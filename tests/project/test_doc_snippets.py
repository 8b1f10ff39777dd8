"""The manual's settings files, its examples in tables and sentences, and what cannot run here."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from shapeserve import Client, Context, Model, Settings, errors
from tests.support.graphs import ROOT, dense, graph, identity
from tests.support.hooks import with_hooks
from tests.support.manifests import SECRETS
from tests.support.manual import ACTIVATED, PAGES, check_step, example, lines, steps
from tests.support.operators import build, entry, tensor, text
from tests.support.server import Server, folder_of, output

MANUAL = "\n".join(page.read_text() for page in PAGES.values())
TOKENS = graph("(int64[N, T] input_ids) => (float[N, T] y) { y = Cast <to = 1> (input_ids) }")
PETS = graph(
    "(float[N, 2] x) => (float[N, 2] species, float[N, 2] age) { species = Neg(x) age = Abs(x) }"
)
ECHO = """
preprocess = lambda request: [1]

def postprocess(outputs, request):
    if request.files:
        return request.form | {file.field: file.body.decode() for file in request.files}
    return [request.text, request.query]
"""


def table_examples(page, heading):
    """The code in the last column of the table whose first heading this is."""
    table = PAGES[page].read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return re.findall(r"`([^`]+)` \|$", table, re.MULTILINE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(
        tmp_path_factory.mktemp("manual"), any=identity(shape="[]"), tokens=TOKENS, pets=PETS
    )
    files = {
        "tokens.toml": example("docs/settings.md", "device ="),
        "pets.toml": example("docs/triton-repositories.md", "[labels]"),
        "hooks.py": "preprocess = lambda request: request.json",
        "labels.txt": "no\nyes",
        "species.txt": "cat\ndog",
    }
    for name, content in files.items():
        (folder / name).write_text(content)
    for id in ("detector", "digits", "sentences", "match"):
        with_hooks(folder, id, identity(), ECHO)
    with Server(folder) as server:
        yield server


def test_the_settings_files_take_effect(server):
    tokens, pets = server.info("tokens"), server.info("pets")

    assert tokens["inputs"][0]["shape_range"] == [[1, 32], [1, 512]]
    assert (tokens["outputs"][0]["labels"], tokens["padding"]["enabled"]) == (["no", "yes"], True)
    assert output(server.post("/models/tokens/invoke", json=[[3, 4]])).tolist() == [[3, 4]]
    assert [spec["labels"] for spec in pets["outputs"]] == [["cat", "dog"], ["young", "adult"]]


def test_each_of_the_readmes_lines_is_a_whole_job(serve, tmp_path):
    for folder in "models", "examples":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns(".*"))
    file, hub, table = table_examples("README.md", "You have")

    server = serve(None, command=file.split(), env=ACTIVATED, cwd=tmp_path)
    check_step(table, cwd=tmp_path)

    assert server.post("/predict", content=(ROOT / "examples/digits.json").read_bytes()).is_success
    assert (tmp_path / "scores.csv").read_text().startswith("label,")
    assert f"$ {hub} &" in PAGES["README.md"].read_text()  # which the real suite runs


def test_each_form_of_a_tensor_is_read(server):
    forms = table_examples("docs/http-api.md", "A tensor is")

    nested, flat, filled, rows = (output(server.predict("any", json.loads(x))) for x in forms)

    assert nested.tolist() == flat.tolist() == rows[[0, 4]].tolist() == [[1, 2], [3, 4]]
    assert (filled.shape, filled.min(), filled.max()) == ((1, 3, 224, 224), 0.5, 0.5)
    assert (rows.shape, rows.sum()) == ((20, 2), 10)


def test_each_way_to_invoke_reaches_the_hooks(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cat.jpg").write_text("cat")
    Path("a.png").write_text("a")

    with Client(str(server.base_url)) as client:
        names = {"client": client, "Path": Path, "png_bytes": b"b"}
        calls = table_examples("docs/client.md", "To send")
        file, drawing, document, form = (eval(call, names) for call in calls)

    assert file == ["cat", {"threshold": "0.5"}]
    assert f'"{drawing[0]}"' in calls[1]
    assert json.loads(document[0]) == {"sentences": ["Hello."]}
    assert form == {"mode": "fast", "left": "a", "right": "b"}


def test_an_operators_input_can_be_marked_absent():
    absent, x = json.loads(example("docs/operators.md", '{"format"')), tensor([1, 1])

    model = build(text(entry("MatMulV2", [x, x, absent], [x])))

    assert model.run({"input_0": [[2]], "input_1": [[3]]})["output_0"].tolist() == [[6]]


def test_a_key_that_is_made_as_shown_encrypts(tmp_path):
    [command] = re.findall(r"`(openssl .*? > model\.key)`", MANUAL)
    folder_of(tmp_path, plain=dense())

    check_step(command, cwd=tmp_path)
    check_step("shapeserve export plain.onnx -o sealed --enc-key-file model.key", cwd=tmp_path)

    key = bytes.fromhex((tmp_path / "model.key").read_text())
    assert Model().build(tmp_path / "sealed", dec_key=key).output_specs[0].shape == (-1, 3)


def test_ci_runs_the_suites_that_are_named_and_the_other_targets_exist():
    targets = set(re.findall(r"(?:^|`)make ([\w-]+)", MANUAL, re.MULTILINE))
    suites = {target for target in targets if target.startswith("test")}

    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)

    assert suites - {"test-deploy"} <= set((ROOT / ".ci/run").read_text().split())
    assert {line.split()[1] for line in lines(example("docs/conformance.md", "make"))} <= suites


def test_the_extras_and_programs_that_are_named_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(re.findall(r"pip install '\.\[(\w+)]'", MANUAL))
    programs = re.findall(r"python -m ([\w.]+)", MANUAL)

    assert {"grpc"} <= extras <= project["optional-dependencies"].keys()
    assert {bool(importlib.util.find_spec(program)) for program in programs} == {True}


def test_the_steps_for_cuda_are_the_images_and_name_its_provider():
    _, swap, start = lines(example("docs/gpu.md", "pip install"))
    [(removed, added)] = re.findall(r"uninstall -y (\S+) .*install '(.*)'", swap)
    _, _, path, flag, device = start.split()

    image = (ROOT / "Dockerfile").read_text()
    assert re.search(rf'uninstall -y {removed} .*\n.*install .*"{re.escape(added)}>=', image)
    assert Settings(path=ROOT / path, **{flag.removeprefix("--"): device}).device == "cuda"
    with pytest.raises(errors.InvalidSettings, match=r"CUDAExecutionProvider|onnxruntime-gpu"):
        Model().build(dense(), context=Context(device=f"{device}:99"))


def test_kubectl_would_be_given_the_secret_and_the_files_that_the_manifests_need():
    commands = [command for command, _ in steps(example("docs/scaling.md", "$ kubectl"))]
    script = "\n".join(['kubectl() { echo "$@"; }', *commands])

    create, apply = subprocess.check_output(["sh", "-ec", script], text=True).splitlines()

    keys = re.findall(r"--from-literal=([\w-]+)=[0-9a-f]{64}", create)
    assert keys == list(SECRETS[create.removeprefix("create secret generic ").split()[0]])
    assert {(ROOT / file).is_file() for file in shlex.split(apply)[2::2]} == {True}


def test_the_state_table_pairs_inputs_with_outputs_by_name_and_by_pattern(serve, tmp_path):
    model = graph(
        """(float[1] x, float[1] h, float[P] "past_key_values.0")
            => (float[Q] y, float[1] hn, float[Q] "present.0") {
            hn = Add(x, h)
            "present.0" = Concat <axis = 0> ("past_key_values.0", hn)
            y = Identity("present.0")
        }"""
    )
    (folder_of(tmp_path, m=model) / "m.toml").write_text(example("docs/streams.md", "[state]"))
    server = serve(tmp_path)

    server.predict("m", [1], sequence={"id": 1, "start": True})

    assert output(server.predict("m", [2], sequence={"id": 1})).tolist() == [1, 3]
