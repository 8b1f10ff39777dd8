import numpy as np
import onnx
import pytest

from shapeserve import Context, Graph, InputSpec, Model, ModelType, Tensor, errors
from shapeserve.formats.encrypted import encrypt
from tests.support import scikit
from tests.support.graphs import (
    DIGITS,
    FIXTURES,
    ROOT,
    STATIC_CNN,
    dense,
    floats,
    graph,
    identity,
    oracle,
    save_with_external_data,
)

KEY = b"0123456789abcdef"
AFFINE = graph(
    """(float[N, 2] x) => (float[N, 2] y) {
        b = Constant <value = float[2] {10, 20}> ()  h = MatMul(x, w)  y = Add(h, b)
    }""",
    w=np.eye(2, dtype=np.float32),
)


def answer(model):
    return model.run({"x": [[1, 2]]})["y"].tolist()


def exported(model, path, *arguments, **options):
    model.export(path, *arguments, **options)
    onnx.checker.check_model(path, full_check=True)
    return path


def test_weights_are_read_and_updated_by_name_in_constant_nodes_too():
    model = Model().build(AFFINE).resize({"x": [1, 2]})
    maps = {tensor.name: tensor for tensor in model.getFeatureMaps()}
    assert {name: tensor.shape for name, tensor in maps.items()} == {"w": (2, 2), "b": (2,)}

    maps["b"].numpy()[:] = 0
    assert answer(model) == [[11, 22]]
    assert answer(model.updateFeatureMaps([maps["b"]])) == [[1, 2]]
    assert answer(model.update_feature_maps({"w": np.float32([[0, 1], [1, 0]])})) == [[2, 1]]
    assert model.input_specs[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (Tensor(floats(4), "w"), errors.ShapeMismatch),
        (Tensor(np.eye(2), "w"), errors.DtypeMismatch),
        (Tensor(floats(2, 2), "W"), errors.UnknownTensor),
        (Tensor(floats(2), "b"), errors.InvalidRequest),
    ],
)
def test_an_update_is_all_or_nothing(bad, error):
    model = Model().build(AFFINE)

    with pytest.raises(error):
        model.update_feature_maps([Tensor(floats(2), "b"), bad])

    assert answer(model) == [[11, 22]]


def test_an_export_has_the_current_weights_and_shapes_and_stands_alone(tmp_path):
    model = Model().build(save_with_external_data(AFFINE, tmp_path / "in.onnx"))
    model.update_feature_maps({"b": np.float32([0, 1])})
    model.resize([InputSpec([-1, 2], shape_range=[[1, 4]])])

    path = exported(model, tmp_path / "out.onnx")

    assert oracle(path.read_bytes(), {"x": np.float32([[1, 2]])})["y"].tolist() == [[1, 3]]
    assert Model().build(path).input_specs == model.input_specs


@pytest.mark.parametrize(
    "source",
    [
        STATIC_CNN,
        graph("(float[1, 4] x) => (float[1, 4] y) { m = ReduceMax(x) y = Sub(x, m) }"),
        FIXTURES / "mindir/lenet5.mindir",
    ],
    ids=["repaired", "row_by_row", "mindir"],
)
def test_a_resized_static_export_is_exported_resized(source, tmp_path):
    model = Model().build(source)
    [spec] = model.input_specs
    feeds = {spec.name: floats(3, *spec.shape[1:])}

    model.resize([InputSpec([-1, *spec.shape[1:]])], row_by_row=True)
    path = exported(model, tmp_path / "out.onnx")

    for name, expected in model.run(feeds).items():
        np.testing.assert_allclose(oracle(path, feeds)[name], expected, atol=1e-5)


@pytest.mark.parametrize(
    "source",
    [scikit.forest(), *sorted((ROOT / "models").glob("[!.]*.*"))],
    ids=lambda source: getattr(source, "name", "forest"),
)
def test_every_kind_of_model_exports_with_its_signature(source, tmp_path):
    model = Model().build(source)

    again = Model().build(exported(model, tmp_path / "out.onnx"))

    assert again.input_specs == model.input_specs
    assert [t.labels for t in again.get_outputs()] == [t.labels for t in model.get_outputs()]


def test_a_cut_keeps_only_what_its_outputs_need(tmp_path):
    path = exported(Model().build(STATIC_CNN), tmp_path / "out.onnx", 0, True, ["features"])

    cut = Model().build(path)

    assert cut.output_specs == [InputSpec([1, 4, 6, 6], name="features")]
    assert [tensor.name for tensor in cut.get_feature_maps()] == ["filters"]


def test_quantised_weights_are_a_quarter_of_the_size_and_nearly_right(tmp_path):
    source, x = dense(256, 256), floats(4, 256)

    path = exported(Model().build(source), tmp_path / "out.onnx", quantization_type=1)

    expected = oracle(source, {"x": x})["y"]
    assert path.stat().st_size < 0.28 * len(source)
    assert np.abs(oracle(path, {"x": x})["y"] - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (AFFINE, {"quantization_type": 3}, "quantization_type"),
        (AFFINE, {"output_tensor_names": ["H"]}, "did you mean 'h'"),
        (AFFINE, {"enc_key": b"short"}, "16, 24 or 32"),
        (identity(shape="[]"), {}, "unknown rank"),
    ],
    ids=["type", "name", "key", "rank"],
)
def test_a_failed_export_leaves_the_old_file(tmp_path, source, options, message):
    (path := tmp_path / "out.onnx").write_bytes(b"old")

    with pytest.raises(errors.ShapeserveError, match=message):
        Model().build(source).export(path, **options)

    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("key", [None, KEY])
def test_past_protobufs_limit_weights_go_to_a_data_file(tmp_path, monkeypatch, key):
    monkeypatch.setattr("shapeserve.engine.large.MAX_EMBEDDED_BYTES", 1000)
    source, x = dense(64, 64), floats(1, 64)

    Model().build(source).export(tmp_path / "out.onnx", enc_key=key)

    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.onnx", "out.onnx.data"]
    assert (floats(64).tobytes() in (tmp_path / "out.onnx.data").read_bytes()) == (key is None)
    again = Model().build(tmp_path / "out.onnx", dec_key=key)
    np.testing.assert_array_equal(again.run({"x": x})["y"], oracle(source, {"x": x})["y"])


def test_what_was_decrypted_is_exported_encrypted_unless_asked(tmp_path):
    model = Model().build(encrypt(AFFINE, KEY, "AES-CBC"), dec_key=KEY)

    model.export(tmp_path / "sealed.onnx")

    with pytest.raises(errors.InvalidModel, match="no key was given"):
        Model().build(tmp_path / "sealed.onnx")
    assert answer(Model().build(tmp_path / "sealed.onnx", dec_key=KEY)) == [[11, 22]]
    assert answer(Model().build(exported(model, tmp_path / "o.onnx", enc_mode=None))) == [[11, 22]]


def test_every_java_form_of_build(tmp_path):
    (plain := tmp_path / "plain.onnx").write_bytes(AFFINE)
    (sealed := tmp_path / "sealed.onnx").write_bytes(encrypt(AFFINE, KEY))
    context, kind, graph_ = Context(threads=1), ModelType.MT_ONNX, Graph()
    graph_.load(plain)

    for arguments in [
        (graph_, context, None),
        (Graph.load(sealed, KEY), context),
        (plain, kind, context),
        (AFFINE, 3, context),
        (plain, context),
        (sealed, kind, context, KEY, "AES-GCM"),
        (sealed.read_bytes(), kind, context, list(KEY.decode()), "AES-GCM"),
        (sealed, context, KEY.decode(), "AES-GCM"),
        (sealed, None, KEY),
    ]:
        assert answer(Model().build(*arguments)) == [[11, 22]]
    graph_.free()
    with pytest.raises(errors.InvalidState):
        Model().build(graph_)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (encrypt(AFFINE, KEY), {"dec_key": KEY[::-1]}, "wrong key"),
        (encrypt(AFFINE, KEY), {"dec_key": KEY, "dec_mode": "AES-CBC"}, "with AES-GCM, not"),
        (encrypt(AFFINE, KEY)[:-5], {"dec_key": KEY}, "truncated"),
        (encrypt(b"garbage that unpads", KEY, "AES-CBC"), {"dec_key": KEY}, "wrong key"),
        (AFFINE, {"dec_key": KEY}, "is not encrypted"),
        (DIGITS, {"model_type": ModelType.MT_MINDIR}, "is MT_ONNX, not MT_MINDIR"),
        (DIGITS, {"model_type": ModelType.MT_OM}, "compiled for one Ascend chip"),
        (DIGITS, {"model_type": 9}, "is a ModelType"),
    ],
    ids=range(8),
)
def test_a_wrong_key_or_type_says_so(source, options, message):
    with pytest.raises(errors.InvalidModel, match=message) as caught:
        Model().build(source, **options)

    assert KEY.decode() not in str(caught.value)
