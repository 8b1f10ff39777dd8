import numpy as np
import pytest

from tests.support.graphs import ADD, DIGITS, SLOW, floats, graph, identity, oracle, scale
from tests.support.rpc import Client
from tests.support.server import Server, folder_of
from tests.support.triton import model_folder, scheduled_repository

pytestmark = pytest.mark.clients

TYPES = ("float", "double", "float16", "bfloat16", "int64", "uint8", "bool", "string")
CONFIG = """
max_batch_size: 8
input [{ name: "x", data_type: TYPE_FP32, dims: [64] }]
output [{ name: "scores", data_type: TYPE_FP32, dims: [10], label_filename: "labels.txt" }]
"""
SCALARS = graph("(float k) => (float y) { y = Neg(k) }")
SCALARS_CONFIG = 'input { name: "k" dims: [1] } output { name: "y" dims: [1] }'


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """What the programs send, and what plain ONNX Runtime answers."""
    path, x = tmp_path_factory.mktemp("samples") / "samples.npz", floats(3, 64)
    tripler = np.frombuffer(scale(3), np.uint8)
    np.savez(path, x=x, tripler=tripler, **oracle(DIGITS.read_bytes(), {"x": x}))
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: identity(name, "[]") for name in TYPES} | {"add": ADD, "slow": SLOW}
    folder = folder_of(tmp_path_factory.mktemp("repository"), **models)
    folder_of(folder / "digits/1", model=DIGITS.read_bytes())
    (folder / "digits/config.pbtxt").write_text(CONFIG)
    (folder / "digits/labels.txt").write_text("".join(f"digit {n}\n" for n in range(10)))
    model_folder(folder / "scalars", SCALARS_CONFIG, {"1/model.onnx": SCALARS})
    with Server(folder, "--grpc-port=0", "--workers=2", "--shared-memory") as server:
        yield server


def address(server, client):
    return server.grpc_address if "grpc" in client else f"127.0.0.1:{server.port}"


@pytest.mark.parametrize("client", ["http", "grpc", "http.aio", "grpc.aio"])
def test_tritonclient(run_program, server, samples, client):
    printed = run_program("triton", "use_triton.py", client, address(server, client), samples)

    assert printed.endswith("passed\n")


@pytest.mark.parametrize("client", ["http", "grpc"])
def test_tritonclient_runs_ensembles_and_sequences(run_program, serve, tmp_path, client):
    server = serve(scheduled_repository(tmp_path), "--grpc-port=0", "--workers=2")

    printed = run_program("triton", "use_triton_sequences.py", client, address(server, client))

    assert printed.endswith("passed\n")


@pytest.mark.parametrize("client", ["v1", "v2", "grpc"])
def test_kserve(run_program, server, samples, client):
    printed = run_program("kserve", "use_kserve.py", client, address(server, client), samples)

    assert printed.endswith("passed\n")


def test_our_schema_is_tritonclients_on_the_wire(run_program):
    assert "ModelStreamInfer" in run_program("together", "compare_schemas.py")


def test_the_server_can_share_a_process_with_tritonclient(python_with, serve, tmp_path):
    start = "import tritonclient.grpc; from shapeserve.cli import main; main()"
    folder = folder_of(tmp_path, m=scale(2))

    server = serve(
        None, command=[python_with("together"), "-c", start, "serve", folder, "--grpc-port=0"]
    )

    with Client(server) as client:
        assert client.infer("m", x=np.float32([[1]])) == 2
        assert client.call("ModelConfig", {"name": "m"}).config.name == "m"
