from pydoc_data.topics import topics

import numpy as np
import pytest

from shapeserve import Client
from tests.support.manual import example
from tests.support.server import eventually
from tests.support.text_models import unit

pytestmark = pytest.mark.real


def test_minilm_stays_close_whatever_shares_its_batch(serve, tmp_path):
    settings = example("docs/tuning.md", "source =")
    (tmp_path / "rough.toml").write_text(settings)
    (tmp_path / "exact.toml").write_text(settings.replace('"int8"', '"float32"'))
    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    words = [part.split() for part in paragraphs if len(part.split()) > 3][::20]
    texts = [" ".join(each[: 1 + at % 60]) for at, each in enumerate(words)]
    server = serve(tmp_path)
    eventually(lambda: "loading" not in server.get("/health").text, 600)
    if "no faster" in server.info("rough").get("reason", ""):
        pytest.skip("int8 is no faster on this CPU")

    with Client(str(server.base_url)) as client:
        rough, exact = (client.embed(id, texts, truncate=True) for id in ("rough", "exact"))
        alone = [client.embed("rough", text, truncate=True) for text in texts]

    assert 0.99 < np.vecdot(unit(rough), unit(exact)).min() < 0.9999
    np.testing.assert_allclose(alone, rough, atol=1e-6)
    assert server.info("rough")["precision"]["measured_on"] == "sentences"
