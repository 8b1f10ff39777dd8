import os
import socket
import subprocess

import pytest

from tests.support.graphs import DIGITS, scale
from tests.support.server import SHAPESERVE, folder_of


def failure(*arguments, **env):
    command = [*SHAPESERVE, "serve", *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["missing.onnx"], {}, "there is no file or folder 'missing.onnx'"),
        ([], {}, "'path' is required"),
        ([DIGITS], {"SHAPESERVE_MAX_QUEUE": "many"}, "max_queue: Input should be a valid integer"),
        ([DIGITS, "--device=tpu"], {}, "device 'tpu' is not available"),
        ([DIGITS, "--tls-cert=missing.pem"], {}, "cannot use --tls-cert"),
    ],
)
def test_a_bad_setting_stops_the_start(arguments, env, message):
    assert message in failure(*arguments, **env)


def test_a_taken_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another" in failure(DIGITS, "--port", taken.getsockname()[1])


def test_a_name_needs_a_lone_model(tmp_path):
    assert "lone model" in failure(folder_of(tmp_path, a=scale(1), b=scale(1)), "--name=c")


def test_flags_win_over_variables_and_misspelt_variables_are_noticed(serve):
    env = {"SHAPESERVE_NAME": "variable", "SHAPESERVE_BATCHING": "false", "SHAPESERVE_PROT": "1"}
    server = serve(DIGITS, "--name=flag", env=env)

    assert server.info("flag")["batching"]["enabled"] is False
    assert "did you mean 'SHAPESERVE_PORT'" in server.log
