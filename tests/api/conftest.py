import numpy as np
import pytest

from tests.support import scikit
from tests.support.graphs import ADD, DIGITS, LOOKUP, graph, identity
from tests.support.server import Server, folder_of

TYPES = ("float", "float16", "bfloat16", "int64", "uint64", "uint8", "bool", "string")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """One server with every kind of signature, for tests that change nothing."""
    models = {name: identity(name, "[]") for name in TYPES} | {
        "digits": DIGITS.read_bytes(),
        "add": ADD,
        "lookup": LOOKUP,
        "forest": scikit.forest(),
        "image": identity(shape="[N, 3, 32, 32]"),
        "scalar": identity(shape=""),
        "named_data": graph("(float[N] data) => (float[N] y) { y = Neg(data) }"),
        "two": graph("(float[N] x) => (float[N] y, float[N] file) { y = Neg(x) file = Abs(x) }"),
        "biased": graph(
            "(float[N] x, float[1] bias) => (float[N] y) { y = Add(x, bias) }",
            bias=np.float32([10]),
        ),
        "sequence": graph("(seq(float[N]) x) => (seq(float[N]) y) { y = Identity(x) }"),
        "optional": graph("(optional(float[N]) x) => (optional(float[N]) y) { y = Identity(x) }"),
        "map": graph(
            """(map(string, float) x) => (float[1, 2] y) {
                y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
            }"""
        ),
        "broken": b"not a model",
    }
    with Server(folder_of(tmp_path_factory.mktemp("zoo"), **models)) as server:
        yield server
