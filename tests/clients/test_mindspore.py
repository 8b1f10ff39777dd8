import numpy as np
import pytest

from tests.support.manual import example
from tests.support.server import output

pytestmark = pytest.mark.clients


def test_the_manuals_export_is_batched_and_gives_mindspores_results(run_program, serve, tmp_path):
    run_program("mindspore", "use_mindspore.py", example("docs/mindir.md", "net."), tmp_path)
    server = serve(tmp_path)

    reply = server.post("/models/net/predict", content=(tmp_path / "x.npy").read_bytes())

    assert server.info("net")["batching"]["enabled"]
    np.testing.assert_allclose(output(reply, "output_0"), np.load(tmp_path / "y.npy"), atol=1e-4)
