"""A model answers as it was built, or refuses, whatever happens to its files."""

import os

import numpy as np
import onnx
import pytest

from shapeserve import Model, errors
from tests.support.graphs import dense, floats, graph, oracle, save_with_external_data

OLD, NEW = dense(512, 512, seed=1), dense(512, 512, seed=2)
X = floats(2, 512)
RIGHT = oracle(OLD, {"x": X})["y"]


def save_whole(model, path):
    path.write_bytes(model)


def copy_over(new, old):
    """As `cp -p` does between files of one time."""
    was = old.stat()
    old.write_bytes(new.read_bytes())
    os.utime(old, ns=(was.st_atime_ns, was.st_mtime_ns))


def truncate(new, old):
    old.write_bytes(b"")


@pytest.fixture(params=[copy_over, truncate])
def damage(request):
    return request.param


@pytest.fixture(params=[(save_whole, "m.onnx"), (save_with_external_data, "weights.bin")])
def model(request, damage, tmp_path):
    save, name = request.param
    for folder, content in ("old", OLD), ("new", NEW):
        (tmp_path / folder).mkdir()
        save(content, tmp_path / folder / "m.onnx")
    with Model().build(tmp_path / "old/m.onnx") as model:
        damage(tmp_path / "new" / name, tmp_path / "old" / name)
        yield model


def test_its_answers_stay(model):
    np.testing.assert_allclose(model.predict({"x": X})[0], RIGHT, atol=1e-4)


def test_what_would_read_the_files_again_is_refused(model, tmp_path):
    with pytest.raises(errors.InvalidState, match="overwritten after it was opened"):
        model.export(tmp_path / "out.onnx")

    assert not (tmp_path / "out.onnx").exists()
    np.testing.assert_allclose(model.predict({"x": X})[0], RIGHT, atol=1e-4)


def test_a_run_is_refused_if_data_too_large_to_copy_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr("shapeserve.formats.onnx_file._MAX_EMBEDDED_BYTES", 0)
    proto = onnx.load_from_string(graph("(float[N] x) => (float[N] y) { y = Add(x, k) }"))
    value = onnx.numpy_helper.from_array(np.ones(512, np.float32))
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], value=value))
    options = {"location": "k.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, **options)
    model = Model().build(tmp_path / "m.onnx")
    np.testing.assert_array_equal(model.run({"x": X[0]})["y"], X[0] + 1)

    (tmp_path / "k.bin").write_bytes(bytes(2049))

    with pytest.raises(errors.InvalidState, match="overwritten after it was opened"):
        model.run({"x": X[0]})
