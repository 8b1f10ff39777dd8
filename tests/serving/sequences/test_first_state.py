"""The first state of models whose files say little about it, against callers who carry it."""

import re

import numpy as np
import pytest

from tests.support.graphs import floats, graph, oracle
from tests.support.pipelines import sequence, with_settings
from tests.support.server import Server, folder_of, output, refusal

STATE = 'state.h = "hn"'


def gru(x, h, hidden=5):
    return graph(
        f"""(float[{x}] x, float[{h}] h) => (float[?, ?, ?, ?] y, float[{h}] hn) {{
            y, hn = GRU <hidden_size = {hidden}> (x, w, r, "", "", h)
        }}""",
        w=floats(1, 3 * hidden, 2),
        r=floats(1, 3 * hidden, hidden, seed=1),
    )


def window(length, rows="B"):
    return graph(
        f"""(float[{rows}, T, 2] x, float[{rows}, P, 2] h) => (float[?, 2] y, float[?, Q, 2] hn) {{
            all = Concat <axis = 1> (h, x)  hn = Slice(all, start, end, one)
            y = ReduceMean <keepdims = 0> (hn, one)
        }}""",
        start=[-length],
        end=[1 << 40],
        one=[1],
    )


def added(x, h, /, **weights):
    body = "hn = Add(x, h)  y = Neg(hn)"
    return graph(
        f"(float[{x}] x, float[{h}] h) => (float[?, ?] y, float[?, ?] hn) {{ {body} }}", **weights
    )


def convolution(kernel):
    """Its cache must start as zeros, although the file leaves its length open."""
    return graph(
        """(float[B, 1, T] x, float[B, 1, P] h) => (float[B, 1, U] y, float[B, 1, Q] hn) {
            all = Concat <axis = 2> (h, x)  y = Conv(all, w)  hn = Slice(all, start, end, two)
        }""",
        w=floats(1, 1, kernel),
        start=[1 - kernel],
        end=[1 << 40],
        two=[2],
    )


# As silero-vad: one row of input runs against any rows of state.
LAYERED = graph(
    """(float[?, 4] x, float[1, ?, 4] h) => (float[1, ?, 4] y, float[1, ?, 4] hn) {
        hn = Add(x, h)  y = Neg(hn)
    }"""
)
ZEROS = '{ output = "hn", shape = [-1, 1, 8] }'
STATED = 'batching = false\nstate.h = { output = "hn", shape = [1, -1, 5] }'
# The model, its settings, the shape of a step, and that of the state which it should start with.
CASES = {
    "unnamed": (gru("?, ?, 2", "?, ?, ?"), STATE, (4, 2, 2), (1, 2, 5)),
    "three-units": (gru("?, ?, 2", "1, ?, ?", hidden=3), STATE, (4, 2, 2), (1, 2, 3)),
    "misnamed": (gru("unk1, unk2, 2", "1, unk3, unk4"), STATE, (1, 3, 2), (1, 3, 5)),
    "partly-named": (gru("T, B, 2", "L, B, H"), STATE, (1, 3, 2), (1, 3, 5)),
    "stated-unbatched": (gru("?, ?, 2", "1, ?, 5"), STATED, (3, 2, 2), (1, 2, 5)),
    "broadcast": (added("?, 4", "?, ?"), STATE, (2, 4), (2, 4)),
    "broadcast-input": (LAYERED, STATE, (2, 4), (1, 2, 4)),
    "both-follow": (added("?, ?", "?, ?"), STATE, (2, 6), (2, 6)),
    **{f"window-{n}": (window(n), STATE, (2, 1, 2), (2, 0, 2)) for n in (2, 4, 7, 8)},
    "convolution": (convolution(9), STATE.replace('"hn"', ZEROS), (2, 1, 3), (2, 1, 8)),
    "window-unnamed": (window(4, "?"), STATE, (2, 1, 2), (2, 0, 2)),
}
LEARNT = added("N, 2", "1, 2", h=np.float32([[5, 6]]))
DELAY = graph(
    "(float[?, 2] x, float[?, 2] h) => (float[?, 2] y, float[?, 2] hn) { y = Neg(h)  hn = Relu(x) }"
)
MASKED = graph(
    """(float[B, T] x, float[B, S] mask, float[B, P] h) => (float[B, S] y, float[B, S] hn) {
        hn = Concat <axis = 1> (h, x)  y = Mul(hn, mask)
    }"""
)
# No dim has a name, and in each the state follows `x` and not the input before it.
TWO_INPUTS = {
    "after-a-memory": (
        """(float[?, 1] e, float[?, 1] x, float[?, 1] h) => (float[?, 1] y, float[?, 1] hn) {
            sum = ReduceSum(e, zero)  hn = Add(x, h)  y = Add(hn, sum)
        }""",
        {"e": (3, 1), "x": (2, 1)},
    ),
    "time-first": (
        """(float[?, ?, 1] e, float[?, 1] x, float[?, 1] h) => (float[?, 1] y, float[?, 1] hn) {
            sum = ReduceSum <keepdims = 0> (e, zero)  hn = Sum(sum, x, h)  y = Neg(hn)
        }""",
        {"e": (3, 2, 1), "x": (2, 1)},
    ),
}
COUNTING = graph(
    """(float[?, 2] x, float[?, 2] h, float[?, 1] n)
        => (float[?, 2] y, float[?, 2] hn, float[?, 1] nn) {
        hn = Add(x, h)  nn = Add(n, one)  y = Div(hn, nn)
    }""",
    one=np.float32(1),
)
HALVED = graph(
    """(float[B, 1, T] x, float[B, 1, P] h) => (float[B, 2, P] y, float[B, 1, P] hn) {
        hn = MaxPool <kernel_shape = [2], strides = [2]> (x)  y = Concat <axis = 1> (hn, h)
    }"""
)
OPEN = {"delay": DELAY, "halved": HALVED, **{f"kernel-{n}": convolution(n) for n in (3, 9, 15)}}
OTHERS = {
    **OPEN,
    **{id: graph(text, zero=[0]) for id, (text, _) in TWO_INPUTS.items()},
    "learnt": LEARNT,
    "one-row": added("N, 2", "1, 2"),
    "masked": MASKED,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = folder_of(tmp_path_factory.mktemp("first"), **OTHERS)
    folder_of(folder, **{id: model for id, (model, *_) in CASES.items()})
    with_settings(folder, **dict.fromkeys(OTHERS, STATE))
    with_settings(folder, **{id: text for id, (_, text, *_) in CASES.items()})
    with_settings(folder_of(folder, counting=COUNTING), counting=STATE + '\nstate.n = "nn"')
    with Server(folder) as server:
        yield server


def send(server, model, x, start=False, **inputs):
    return server.predict(model, {"x": x, **inputs}, sequence=sequence("a", start))


@pytest.mark.parametrize("id", CASES)
def test_steps_equal_those_of_a_caller_who_starts_from_the_right_shape(server, id):
    model, _, shape, first = CASES[id]
    h = np.zeros(first, np.float32)

    for at in range(10):
        expected = oracle(model, {"x": (x := floats(*shape, seed=at)), "h": h})
        reply, h = send(server, id, x.tolist(), at == 0), expected["hn"]
        np.testing.assert_allclose(output(reply), expected["y"], atol=1e-5)


def test_a_state_that_could_be_broadcast_keeps_its_rows(server):
    send(server, "broadcast", [[1] * 4] * 2, start=True)

    refusal(send(server, "broadcast", [[1] * 4]), 400, "shape_mismatch")


def test_a_state_with_a_default_starts_from_it(server):
    replies = [send(server, "learnt", [[1, 1]], start) for start in (True, False, True)]

    assert [output(reply).tolist() for reply in replies] == [[[-6, -7]], [[-7, -8]], [[-6, -7]]]


@pytest.mark.parametrize("id", TWO_INPUTS)
def test_a_state_follows_the_input_that_the_graph_ties_it_to(server, id):
    text, shapes = TWO_INPUTS[id]
    feeds = {name: floats(*shape) for name, shape in shapes.items()}

    reply = send(server, id, start=True, **{name: x.tolist() for name, x in feeds.items()})

    expected = oracle(graph(text, zero=[0]), feeds | {"h": np.zeros((2, 1), np.float32)})
    np.testing.assert_allclose(output(reply), expected["y"], atol=1e-5)


def test_a_counter_for_each_row_follows_the_batch_too(server):
    assert [state["shape"] for state in server.info("counting")["state_tensors"]] == [
        [-1, 2],
        [-1, 1],
    ]


@pytest.mark.parametrize("id", OPEN)
def test_an_axis_that_nothing_settles_is_not_guessed_even_in_the_hint(server, id):
    assert re.search(r"shape = \[.*\?.*\] }, where each \? is", server.info(id)["reason"])


def test_a_step_whose_state_could_not_be_fed_back_is_refused_and_changes_nothing(server):
    send(server, "one-row", [[1, 1]], start=True)

    error = refusal(send(server, "one-row", [[1, 1]] * 2), 400, "shape_mismatch")

    assert "resize 'h' too" in error["hint"]
    assert output(send(server, "one-row", [[1, 1]])).tolist() == [[-2, -2]]


def test_an_error_that_names_the_state_says_what_that_is(server):
    send(server, "masked", [[1, 1]], start=True, mask=[[1, 1]])

    reply = send(server, "masked", [[1]], mask=[[1] * 7])

    assert "'h' is the sequence's state" in refusal(reply, 400, "inference_failed")["error"]
