import time
import tracemalloc
from random import Random

import onnx
import pytest
from google.protobuf.message import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from shapeserve.errors import InvalidModel
from tests.support import mindir
from tests.support.mindir import convert, parsed, read

FUZZED = ["dynamic_seq", "legacy_cnn_v1_10", "lstm", "mlp_split_graph", "multi_io"] + [
    f"operators/{name}"
    for name in ("convolutions", "integers", "layouts", "padded_stem", "pools", "slices")
]
RANDOM = st.integers(0, 2**32).map(Random)
NUMBERS = [-(2**31), -3, -2, -1, 0, 1, 2, 3, 7, 8, 9, 17, 19, 20, 25, 39, 2**31 - 1]


def refusal(model, *companion):
    with pytest.raises(InvalidModel) as caught:
        convert(model, *companion)
    return caught.value


def test_all_unsupported_operators_are_listed_at_once():
    error = refusal(read("operators/unsupported"))

    assert [use.split()[0] for use in error.operators] == ["BatchNorm", "BesselI0", "Digamma"]
    assert "BatchNorm in training mode (call net.set_train(False)" in str(error)
    assert "BesselI0, Digamma" in str(error)


@pytest.mark.parametrize(
    ("name", "what", "remedy"),
    [
        ("control_flow", "has control flow", "ops.where"),
        ("operators/training", "is a training graph", "without its loss and optimizer"),
    ],
)
def test_other_kinds_of_graph_are_named_with_a_remedy(name, what, remedy):
    error = refusal(read(name))

    assert what in str(error)
    assert remedy in error.hint


def test_a_graph_that_calls_itself_is_control_flow():
    model = parsed("mlp")
    loop = model.functions.add(name="loop")
    loop.node.add(op_type="REF::loop", output=["again"])
    model.graph.node.add(op_type="REF::loop", output=["never"])

    assert "has control flow" in str(refusal(model))


def test_a_file_from_lites_converter_is_named():
    model = parsed("mlp")
    model.graph.attribute.add(name="fmk")

    assert "MindSpore Lite's converter" in str(refusal(model))


def test_a_file_without_a_table_of_primitives_is_too_old():
    model = parsed("legacy_cnn_v1_10")
    del model.primitives[:]
    for node in model.graph.node:
        node.op_type = node.op_type.removeprefix("REF::").split(":")[0]

    assert "export it again with MindSpore 1.10 or later" in str(refusal(model))


def test_channels_last_is_refused_rather_than_misread():
    model = parsed("lenet5")
    mindir.attribute(mindir.primitive(model, "Conv2D"), "format").s = b"NHWC"

    assert refusal(model).operators == ["Conv2D with channels last"]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("compression_type", 1, "is compressed"),
        ("data_type", 14, "element type 14"),
        ("raw_data", b"1234", "but has 4 bytes"),
    ],
)
def test_weights_that_cannot_be_read_say_why(field, value, message):
    model = parsed("mlp")
    setattr(model.graph.parameter[0], field, value)

    assert message in str(refusal(model))


def test_big_endian_weights_are_refused():
    model = parsed("mlp")
    model.little_endian = False

    assert "big-endian" in str(refusal(model))


def test_a_short_data_file_is_named():
    error = refusal(read("mlp_split_graph"), lambda name: mindir.read_companion(name)[:1000])

    assert "'mlp_split_variables/data_0' are cut short" in str(error)


def test_weights_cannot_multiply_by_sharing_their_bytes():
    model = parsed("mlp_split_graph")
    model.graph.parameter.extend([model.graph.parameter[0]] * 1000)

    assert "belong to another model" in str(refusal(model))


def test_tuples_cannot_multiply_by_sharing_their_parts():
    model = parsed("multi_io")
    pair, name = mindir.node(model, "MakeTuple").op_type, model.graph.output[0].name
    for level in range(64):
        model.graph.node.add(op_type=pair, input=[name, name], output=[name := f"level {level}"])
    model.graph.output[0].name = name

    assert "too many" in str(refusal(model))


def test_every_cut_of_a_file_is_refused():
    data = read("mlp_split_graph")
    # Only skippable fields follow the last primitive.
    last = parsed("mlp_split_graph").primitives[-1].name.encode()

    for size in range(0, data.rindex(last), 7):
        assert "damaged or cut short" in str(refusal(data[:size]))


def any_companion(location):
    return mindir.read_companion("mlp_split_variables/data_0")


def assert_converts_or_refuses(model):
    """Quickly, in little memory, and to a well-formed graph if to any."""
    tracemalloc.start()
    started = time.thread_time()
    try:
        converted = convert(model, any_companion)
    except InvalidModel:
        converted = None
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert time.thread_time() - started < 2
    assert peak < 16 << 20
    if converted is not None:
        for value in [*converted.graph.input, *converted.graph.output]:
            value.type.tensor_type.shape.SetInParent()  # the checker allows no unknown rank
        onnx.checker.check_model(converted)


@settings(max_examples=100)
@given(st.sampled_from(FUZZED), RANDOM)
def test_damaged_bytes_raise_only_our_error(name, random):
    data = bytearray(read(name))
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)

    assert_converts_or_refuses(bytes(data))


def fields_of(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from fields_of(item)


def damage(message, field, names, random):
    value = getattr(message, field.name)
    choices = {
        field.TYPE_INT32: NUMBERS,
        field.TYPE_INT64: [*NUMBERS, 2**40, 2**63 - 1, -(2**63)],
        field.TYPE_FLOAT: [float("nan"), float("inf"), -1.0],
        field.TYPE_STRING: names,
    }.get(field.type)
    if choices is None or random.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(value, int | float | str):
        setattr(message, field.name, random.choice(choices))
    elif value:
        value[random.randrange(len(value))] = random.choice(choices)


@settings(max_examples=150)
@given(st.sampled_from(FUZZED), RANDOM)
def test_well_formed_nonsense_raises_only_our_error(name, random):
    model = parsed(name)
    names = [name for node in model.graph.node for name in (node.op_type, *node.output)]
    for message, field in random.sample(list(fields_of(model)), random.randint(1, 4)):
        damage(message, field, names, random)

    assert_converts_or_refuses(model)
