import math

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

from shapeserve import Model, errors
from shapeserve.cli.commands import commands
from shapeserve.formats.mindir import is_mindir
from shapeserve.graph.weights import read_weights, write_weights
from tests.support import mindir
from tests.support.graphs import DIGITS
from tests.support.mindir import MINDIR, assert_gives, build, case, convert, parsed, read

CASES = sorted(
    path.relative_to(MINDIR).as_posix().removesuffix(".npz")
    for path in MINDIR.rglob("*.npz")
    if path.stem != "control_flow"
)
# Exported with fixed shapes, so their second case is for the test of other sizes.
STATIC = ["operators/convolutions", "operators/pools"]
NAMES = [name for name in CASES if not name.endswith(".case2")]


def dims(value):
    shape = value.type.tensor_type.shape
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in shape.dim]


def with_free_dims(converted):
    for value in [*converted.graph.input, *converted.graph.output]:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return converted


@pytest.mark.parametrize("name", sorted({*CASES} - {f"{name}.case2" for name in STATIC}))
def test_results_are_mindspores(name):
    assert_gives(MINDIR / f"{name.removesuffix('.case2')}.mindir", *case(name))


def test_split_weights_and_encrypted_files_load_by_path():
    assert_gives(MINDIR / "mlp_split_graph.mindir", *case("mlp"))
    for mode in ("gcm", "cbc"):
        assert_gives(mindir.ENCRYPTED / f"mlp.{mode}.mindir", *case("mlp"), dec_key=mindir.KEY)


def test_split_weights_cannot_lie_outside_the_folder(tmp_path):
    model = mindir.parsed("mlp_split_graph")
    for weight in model.graph.parameter:
        weight.external_data.location = str(MINDIR / "mlp_split_variables/data_0")
    (path := tmp_path / "model.mindir").write_bytes(model.SerializeToString())

    with pytest.raises(errors.InvalidModel, match="outside the model's folder"):
        Model().build(path)


@pytest.mark.parametrize("name", ["lenet5", "mobilenetv2_small", "transformer_encoder", "lstm"])
def test_a_static_export_takes_twice_its_batch(name):
    feeds, expected = case(name)
    twice = {key: np.concatenate([array, array]) for key, array in feeds.items()}

    model = Model().build(MINDIR / f"{name}.mindir").resize({k: a.shape for k, a in twice.items()})

    np.testing.assert_allclose(
        model.predict(twice)[0], np.concatenate([expected[0]] * 2), atol=1e-4
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_graph_is_standard_onnx_and_the_same_each_time(name):
    converted = convert(read(name))

    onnx.checker.check_model(converted, full_check=True)
    assert converted.ir_version <= 10
    assert [(opset.domain, opset.version) for opset in converted.opset_import] == [("", 20)]
    assert converted.SerializeToString() == convert(read(name)).SerializeToString()


def test_mindir_is_told_from_other_files_by_content():
    assert all(is_mindir(path.read_bytes()) for path in MINDIR.rglob("*.mindir"))
    encrypted = (mindir.ENCRYPTED / "mlp.gcm.mindir").read_bytes()
    assert not any(map(is_mindir, [b"", b"\nMindSpore", DIGITS.read_bytes(), encrypted]))


def test_inputs_keep_their_names_and_dynamic_dims_are_unnamed():
    several, dynamic = convert(read("multi_io")).graph, convert(read("dynamic_seq")).graph

    assert [(value.name, dims(value)) for value in several.input] == [
        ("user", [3, 8]),
        ("item", [3, 5]),
        ("category", [3]),
    ]
    assert [dims(value) for value in dynamic.output] == [["", "", 16], ["", 2]]


def test_a_rank_that_mindspore_lost_is_recovered():
    assert list(parsed("operators/padded_stem").graph.output[0].tensor[0].dims) == [-2]
    assert dims(convert(read("operators/padded_stem")).graph.output[0]) == ["", 2]


@pytest.mark.parametrize("name", ["resnet_small", "transformer_encoder", "lstm"])
def test_the_weights_are_exactly_mindspores_parameters(name):
    weights = read_weights(convert(read(name)))

    assert {name: (list(array.shape), array.tobytes()) for name, array in weights.items()} == {
        parameter.name.split(":", 1)[1]: (list(parameter.dims), parameter.raw_data)
        for parameter in parsed(name).graph.parameter
    }


def test_an_lstm_follows_its_updated_weights():
    converted, (feeds, expected) = convert(read("lstm")), case("lstm")
    weights = read_weights(converted)
    write_weights(converted, {name: 0 * weights[name] for name in weights if "lstm." in name})

    assert_gives(converted, feeds, [0 * expected[0], np.tile(weights["fc.bias"], (2, 1))])


def test_an_lstm_exported_for_a_gpu_has_both_biases():
    model = parsed("lstm")
    biases = mindir.node(model, "Add").input
    [summed] = [n for n in model.graph.node if mindir.node(model, "Add").output[0] in n.input]
    [parts] = [n for n in model.graph.node if summed.output[0] in n.input]
    second = type(summed)()
    second.CopyFrom(summed)
    summed.input[0], second.input[0], second.output[0] = *biases, "second"
    parts.input.append("second")
    model.graph.node.insert(list(model.graph.node).index(parts), second)
    mindir.attribute(mindir.node(model, "Concat"), "shape").tensors[0].dims[0] += 32

    assert_gives(convert(model), *case("lstm"))


def test_a_slices_bounds_may_be_a_tensor_as_in_dynamic_exports_of_2_0():
    model, (feeds, expected) = parsed("multi_io"), case("multi_io")
    cut = mindir.node(model, "StridedSlice")
    [constant] = [node for node in model.graph.node if cut.input[2] in node.output]
    ends = np.array([item.ints[0] for item in mindir.attribute(constant, "value").values])
    cut.input[2] = "graph:ends"
    model.graph.input.add(name="graph:ends").tensor.add(dims=ends.shape, data_type=7)

    assert_gives(convert(model), {**feeds, "ends": ends}, expected)


def test_an_output_is_found_by_its_mindspore_node():
    with build(convert(read("lstm"))) as model:
        [scores] = model.get_outputs_by_node_name("Default/fc-Dense/BiasAdd-op0")

    assert scores.name == "output_1"


def test_names_that_clash_are_kept_apart():
    model = parsed("mlp")
    old = model.graph.parameter[0].name
    model.graph.parameter[0].name = "other:x"
    for node in model.graph.node:
        node.domain = "output_0"
        node.input[:] = ["other:x" if name == old else name for name in node.input]

    assert_gives(convert(model), *case("mlp"))


@pytest.mark.parametrize("name", STATIC)
def test_windows_do_not_fix_the_exported_size(name):
    assert_gives(with_free_dims(convert(read(name))), *case(f"{name}.case2"))


def test_an_lstms_zero_state_does_not_fix_the_exported_batch():
    feeds, expected = case("lstm")
    converted = with_free_dims(convert(read("lstm")))

    assert_gives(converted, {"x": feeds["x"][1:]}, [result[1:] for result in expected])


def test_a_constant_of_one_repeated_value_is_not_stored_whole():
    model = parsed("lstm")
    [state] = [t for n in model.graph.node for a in n.attribute for t in a.tensors if t.raw_data]
    state.raw_data = np.full(state.dims, 0.5, np.float32).tobytes()
    converted = convert(model)

    assert len(read_weights(converted)) == len(model.graph.parameter)
    assert not any((numpy_helper.to_array(t) == 0.5).any() for t in converted.graph.initializer)
    with build(converted) as changed:
        feeds, expected = case("lstm")
        assert not np.allclose(changed.run(feeds)["output_0"], expected[0])


@pytest.mark.parametrize(
    "name",
    ["dynamic_batch", "dynamic_seq"]
    + [
        f"operators/{name}"
        for name in ("convolutions_dynamic", "encoder", "padded_stem", "stacked_lstm")
    ],
)
def test_dynamic_exports_can_be_batched(name):
    report = CliRunner().invoke(commands, ["inspect", str(MINDIR / f"{name}.mindir")]).stdout

    assert "batching on" in report


def test_split_weights_are_read_once_for_each_file():
    asked = []

    def read_companion(location):
        asked.append(location)
        return mindir.read_companion(location)

    assert_gives(convert(read("mlp_split_graph"), read_companion), *case("mlp"))
    assert asked == ["mlp_split_variables/data_0"]


@pytest.mark.parametrize(
    ("a", "b"), [((2, 3), (1, 3)), ((2, 3), (2, 1)), ((2, 1), (2, 1)), ((2, 4), (2, 4))]
)
def test_shapes_that_the_network_raises_for_are_refused(a, b):
    model = Model().build(MINDIR / "operators/checked.mindir")

    with pytest.raises(errors.InferenceFailed, match=r"raises an error .* 'Default/Switch-op\d'"):
        model.predict([np.ones(a), np.ones(b)])
    for steps in 2, 5:
        assert (model.predict([np.ones((3, steps))] * 2)[0].numpy() == 2).all()


@pytest.mark.parametrize("name", ["checked", "encoder"])
def test_a_network_that_checks_shapes_is_still_batched(name):
    result = CliRunner().invoke(commands, ["inspect", str(MINDIR / f"operators/{name}.mindir")])

    assert "batching on" in result.output


def test_float64_and_int64_keep_all_their_digits():
    x, n = (
        np.append(np.linspace(-12, 12, 193), [1e-12, -1e-12]),
        np.array([3, -5, 2**62, 2**62 - 8]),
    )
    erf, softplus, gate = np.vectorize(math.erf), np.logaddexp(x, 0), np.clip(x / 6 + 0.5, 0, 1)
    expected = [
        erf(x),
        x / 2 * (1 + erf(x / 2**0.5)),
        x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        gate,
        x * gate,
        x * np.tanh(softplus),
        1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
        softplus,
        x / (1 + abs(x)),
        np.where(x > 0, x, np.expm1(x)),
        np.where(x > 0, x, 2 * np.expm1(x / 2)),
        np.where(x > 0, x, x / 4),
    ]

    results = Model().build(MINDIR / "operators/wide.mindir").predict([x, n])

    for at, wanted in enumerate(expected):
        np.testing.assert_allclose(results[at], wanted, rtol=1e-13, atol=1e-14, err_msg=str(at))
    exact = [result.numpy().tolist() for result in results[len(expected) :]]
    assert exact == [(n**39).tolist(), 2**63 - 10, (2**63 - 10) // 4, -15]
