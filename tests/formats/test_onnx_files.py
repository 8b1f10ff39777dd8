import numpy as np
import onnx
import pytest

from shapeserve import Model, errors
from tests.support.graphs import (
    dense,
    floats,
    graph,
    naming_external_data,
    oracle,
    save_with_external_data,
)

FEEDS = {"x": floats(2, 40)}
MODEL = dense(40, 30)


def assert_loads(path):
    np.testing.assert_array_equal(Model().build(path).run(FEEDS)["y"], oracle(MODEL, FEEDS)["y"])


def test_external_data_beside_the_file(tmp_path):
    assert_loads(save_with_external_data(MODEL, tmp_path / "model.onnx"))


def test_hugging_faces_cache_layout(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    save_with_external_data(MODEL, snapshot / "model.onnx", "model.onnx_data")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")

    assert_loads(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../secret", "{tmp}/secret", "a/../../secret", ".state/key"])
def test_a_model_cannot_name_a_file_outside_its_folder(tmp_path, location):
    (tmp_path / "model/.state").mkdir(parents=True)
    for secret in ("secret", "model/.state/key"):
        (tmp_path / secret).write_bytes(bytes(16))
    path = tmp_path / "model/model.onnx"
    path.write_bytes(naming_external_data(location.format(tmp=tmp_path)))

    with pytest.raises(errors.InvalidModel, match="outside the model's folder"):
        Model().build(path)


def test_a_buffer_cannot_read_the_working_directory_even_through_a_sparse_tensor(
    tmp_path, monkeypatch
):
    (tmp_path / "secret").write_bytes(bytes(16))
    monkeypatch.chdir(tmp_path)
    model = onnx.load_from_string(naming_external_data("secret"))
    values = model.graph.initializer.pop()
    values.dims[:] = [4]
    indices = onnx.numpy_helper.from_array(np.arange(4))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))

    for data in (naming_external_data("secret"), model.SerializeToString()):
        with pytest.raises(errors.InvalidModel, match="external data"):
            Model().build(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (MODEL[:200], "cut short"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(30), "zip archive"),
        (graph("(float[N] x) => (float[N] y) { y = Frobnicate(x) }"), "Frobnicate"),
        (naming_external_data("gone.bin"), "'gone.bin' is not in the model's folder"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)

    with pytest.raises(errors.InvalidModel, match=message):
        Model().build(tmp_path / "model.onnx")


def test_what_is_not_a_file_is_refused(tmp_path):
    for source, message in [
        (tmp_path / "no.onnx", "No such"),
        (tmp_path, "not a file"),
        (7, "int"),
    ]:
        with pytest.raises(errors.InvalidModel, match=message):
            Model().build(source)
