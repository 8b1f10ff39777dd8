import numpy as np
import onnx
import pytest
from onnx import numpy_helper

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
    assert_gives(convert(read(name.removesuffix(".case2"))), *case(name))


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
    with build(convert(read(name))) as model:
        verdict = model._program.judge_batching()

    assert verdict.enabled, verdict.reason


def test_split_weights_are_read_once_for_each_file():
    asked = []

    def read_companion(location):
        asked.append(location)
        return mindir.read_companion(location)

    assert_gives(convert(read("mlp_split_graph"), read_companion), *case("mlp"))
    assert asked == ["mlp_split_variables/data_0"]
