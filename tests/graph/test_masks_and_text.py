"""Attention masks that read rows by their numbers, and tokenizers: what is batched, and what not.

Each near miss is shown to give other answers in a batch than alone. Many do so only at a length or
a batch size that no probe tries.
"""

import numpy as np
import onnx
import pytest

from shapeserve.graph.rows import RowsMayMix, find_row_axes
from shapeserve.graph.symbolic import BATCH, Tracer
from tests.support import scikit
from tests.support.crowd import at_once, together
from tests.support.graphs import floats, graph, oracle
from tests.support.server import Server, folder_of, output

CONSTANTS = {
    "zero": 0, "one": 1, "seven": 7, "eight": 8, "minus": -1,
    "first": [0], "second": [1], "last": [-1], "sevens": [-1, 7],
}  # fmt: skip
COUNTS = {
    "shape": "Shape(x)",
    "batch": "Gather(shape, zero)",
    "width": "Gather(shape, one)",
    "numbers": "Range(zero, batch, one)",
    "places": "Range(zero, width, one)",
    "down": "Unsqueeze(numbers, second)",
    "across": "Unsqueeze(places, first)",
    "data": "Neg(x)",
}
# `data[down, across]`, as PyTorch's two exporters write it.
BY_COORDINATES = COUNTS | {
    "both": "Max(down, across)",
    "grid": "Shape(both)",
    "rows": "Expand(down, grid)",
    "columns": "Expand(across, grid)",
    "row": "Unsqueeze(rows, last)",
    "column": "Unsqueeze(columns, last)",
    "indices": "Concat <axis = -1> (row, column)",
    "y": "GatherND(data, indices)",
}
BY_OFFSETS = COUNTS | {
    "sizes": "Shape(data)",
    "stride": "Gather(sizes, second)",
    "length": "Gather(sizes, one)",
    "places": "Range(zero, length, one)",
    "flat": "Flatten <axis = 2> (data)",
    "starts": "Mul(down, stride)",
    "indices": "Add(across, starts)",
    "read": "Gather(flat, indices)",
    "y": "Reshape(read, shape)",
}


def model(steps, **changes):
    body = "  ".join(f"{name} = {step}" for name, step in (steps | changes).items())
    return graph(f"(float[N, S] x) => (float[] y) {{ {body} }}", **CONSTANTS)


def text(*, stopwords="", pool='"a", "b"', grams=1, shape="N"):
    counts = ", ".join(["0"] * grams)
    slots = ", ".join(map(str, range(len(pool.split(",")) // grams)))
    normalise = f'StringNormalizer <locale = "C.UTF-8", stopwords = [{stopwords}]>'
    return graph(
        f"""(string[{shape}] x) => (float[] y) {{
            clean = {normalise if stopwords else "Identity"} (x)
            words = com.microsoft.Tokenizer
                <mark = 0, mincharnum = 1, pad_value = "#", separators = [" "]> (clean)
            flat = Flatten(words)
            y = TfIdfVectorizer <
                mode = "TF", min_gram_length = {grams}, max_gram_length = {grams},
                max_skip_count = 0, ngram_counts = [{counts}], ngram_indexes = [{slots}],
                pool_strings = [{pool}]
            > (flat)
        }}"""
    )


SAFE = {
    "by_coordinates": model(BY_COORDINATES),
    "by_offsets": model(BY_OFFSETS),
    "swapped": model(BY_OFFSETS, starts="Mul(stride, down)", indices="Add(starts, across)"),
    "chosen_by_each_row": model(
        BY_COORDINATES, columns="ArgMax <axis = 1> (x)", rows="Unsqueeze(numbers, second)"
    ),
    "viewed_as_it_was": model(
        BY_OFFSETS, w="Gather(shape, second)", same="Concat <axis = 0> (last, w)",
        data="Reshape(x, same)",
    ),
    "batch_size_cancelled": model(
        BY_COORDINATES, size="Mul(batch, width)", length="Div(size, batch)",
        places="Range(zero, length, one)",
    ),
}  # fmt: skip

NUMBERED, ALONG, OTHER_ROW = "numbers the rows", "along the batch axis", "may read from another row"
AS_DATA = "uses the batch size as data"
ROWS = floats(10, 7)
# The model, the reason that it is given, and a batch that it mixes.
UNSAFE = {
    "number_as_data": (model(COUNTS, f="Cast <to = 1> (down)", y="Add(x, f)"), NUMBERED, ROWS),
    "number_past_a_threshold": (
        model(COUNTS, late="Greater(down, eight)", y="Where(late, data, x)"), NUMBERED, ROWS
    ),
    "number_in_the_data_that_is_read": (
        model(BY_COORDINATES, late="Greater(down, eight)", n="Neg(x)", data="Where(late, n, x)"),
        OTHER_ROW, ROWS,
    ),
    "number_beside_a_proper_read": (
        model(BY_COORDINATES, read="GatherND(data, indices)", late="Greater(down, eight)",
              y="Where(late, x, read)"),
        NUMBERED, ROWS,
    ),
    "number_as_a_column": (
        model(BY_COORDINATES, late="Div(rows, eight)", column="Unsqueeze(late, last)"),
        OTHER_ROW, ROWS,
    ),
    "coordinates_swapped": (
        model(BY_COORDINATES, small="Mul(column, zero)", short="Mod(row, seven)",
              indices="Concat <axis = -1> (small, short)"),
        OTHER_ROW, ROWS,
    ),
    "the_row_before": (
        model(BY_COORDINATES, before="Sub(numbers, one)", down="Unsqueeze(before, second)"),
        OTHER_ROW, ROWS,
    ),
    "numbers_capped": (
        model(BY_COORDINATES, capped="Min(numbers, eight)", down="Unsqueeze(capped, second)"),
        OTHER_ROW, ROWS,
    ),
    "numbers_backwards": (
        model(BY_COORDINATES, end="Mul(batch, minus)", numbers="Range(zero, end, minus)"),
        AS_DATA, ROWS,
    ),
    "numbers_chosen_by_the_data": (
        model(BY_COORDINATES, chosen="ArgMax <axis = 1> (x)", down="Div(chosen, eight)"),
        OTHER_ROW, ROWS,
    ),
    "offsets_from_the_data": (
        model(BY_OFFSETS, k="Cast <to = 7> (x)", positive="Abs(k)", across="Neg(positive)"),
        ALONG, ROWS,
    ),
    "flattened_the_other_way": (
        model(BY_OFFSETS, turned="Transpose(data)", flat="Flatten <axis = 2> (turned)"), ALONG, ROWS
    ),
    "batch_size_not_cancelled": (
        model(COUNTS, more="Mul(batch, seven)", ratio="Div(eight, more)",
              f="Cast <to = 1> (ratio)", y="Add(x, f)"),
        AS_DATA, ROWS,
    ),
    "padding_counted": (text(pool='"a", "#"'), "pads each row", ["a", "a b b"]),
    "padding_between_texts": (
        text(pool='"a", "b"', grams=2, shape="N, 2"), "pads each text", [["a", "b"], ["b b", "a"]]
    ),
    "padding_given_out": (
        graph("""(string[N] x) => (string[] y) {
            y = com.microsoft.Tokenizer
                <mark = 0, mincharnum = 1, pad_value = "#", separators = [" "]> (x)
        }"""),
        "pads each row", ["a", "a b"],
    ),
    "stop_word_dropped": (text(stopwords='"the"'), "stop word", ["the", "a"]),
}  # fmt: skip
# Right at a length of 7, and the length at which they mix rows.
UNSAFE_AT = {
    "rows_regrouped": (
        model(BY_COORDINATES, data="Reshape(x, sevens)", places="Range(zero, seven, one)"), 14
    ),
    "stride_fixed": (model(BY_OFFSETS, stride="Identity(seven)"), 9),
    "stride_capped": (model(BY_OFFSETS, stride="Min(length, eight)"), 9),
    "offsets_before_the_row": (
        model(BY_OFFSETS, back="Sub(seven, length)", moved="Add(places, back)",
              across="Unsqueeze(moved, first)"),
        9,
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = SAFE | {name: model for name, (model, *_) in (UNSAFE | UNSAFE_AT).items()}
    models |= {"counts": text(), "tf_idf": scikit.text_classifier()}
    with Server(folder_of(tmp_path_factory.mktemp("masks"), **models)) as server:
        yield server


def answers_together(server, name, rows, result="y"):
    assert server.info(name)["batching"]["enabled"], server.info(name)
    replies = together(lambda row: server.predict(name, [row]), rows)
    return np.concatenate([output(reply, result) for reply in replies])


def each_alone(model, x):
    return [oracle(model, {"x": x[[row]]})["y"] for row in range(len(x))]


@pytest.mark.parametrize("name", SAFE)
def test_a_read_of_each_rows_own_number_is_batched(server, name):
    x = floats(12, 9)

    alone = np.concatenate(each_alone(SAFE[name], x))

    np.testing.assert_array_equal(answers_together(server, name, x.tolist()), alone)
    np.testing.assert_array_equal(oracle(SAFE[name], {"x": x})["y"], alone)


def test_counts_of_words_are_batched_whatever_the_texts_lengths(server):
    texts = ["a", "", "b a # b b", "c", "a a"]

    counts = answers_together(server, "counts", texts)

    assert counts.tolist() == [[1, 0], [0, 0], [1, 3], [0, 0], [2, 0]]


def test_a_tf_idf_pipeline_is_batched(server):
    texts = [["good"], ["Bad, poor and bad"], ["fine fine fine, not bad"]]

    assert answers_together(server, "tf_idf", texts, "output_label").tolist() == [1, 0, 1]


# These mix along axis 0, but keep their columns apart.
BY_COLUMNS = ("number_as_data", "number_past_a_threshold", "batch_size_not_cancelled")


@pytest.mark.parametrize("name", BY_COLUMNS)
def test_a_near_miss_with_independent_columns_is_batched_only_along_those(server, name):
    model, reason, x = UNSAFE[name]
    alone = [oracle(model, {"x": x[:, [column]]})["y"] for column in range(x.shape[1])]

    with pytest.raises(RowsMayMix, match=reason):
        find_row_axes(Tracer(onnx.load_from_string(model)), {"x": (BATCH, x.shape[1])})
    assert server.info(name)["batching"]["reason"].endswith("axis 1 of 'x', 'y'")
    np.testing.assert_array_equal(oracle(model, {"x": x})["y"], np.concatenate(alone, 1))


@pytest.mark.parametrize("name", [name for name in UNSAFE if name not in BY_COLUMNS])
def test_a_near_miss_mixes_rows_and_is_refused_for_its_structure(server, name):
    model, reason, x = UNSAFE[name]
    x = x if isinstance(x, np.ndarray) else np.array(x, object)

    alone = [row for result in each_alone(model, x) for row in result.tolist()]
    batching = server.info(name)["batching"]

    assert oracle(model, {"x": x})["y"].tolist() != alone
    assert not batching["enabled"]
    assert reason in batching["reason"]


@pytest.mark.parametrize("name", UNSAFE_AT)
def test_a_near_miss_at_one_length_runs_alone_there(server, name):
    model, length = UNSAFE_AT[name]
    x = floats(6, length)
    alone = [result.tolist() for result in each_alone(model, x)]
    assert oracle(model, {"x": x})["y"].tolist() != [row for [row] in alone]

    for _ in range(3):
        replies, runs = at_once(server, name, [{"x": x[[row]]} for row in range(6)])

        assert np.float32([reply["outputs"]["y"]["data"] for reply in replies]).tolist() == alone
        assert runs == 6
