"""A tiny transformer with the files that its libraries would save, and its answers in NumPy."""

import json

import numpy as np

from tests.support.graphs import floats, graph, plain_session

WORDS = [f"w{number}" for number in range(40)]
VOCABULARY = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
WIDTH, POSITIONS, MAX_TOKENS = 8, 48, 32
MODULE = "sentence_transformers.models."

_LAYER = """
    words = Gather(table, input_ids)
    kinds = Gather(types, token_type_ids)
    places = Gather(positions, position_ids)
    x = Sum(words, kinds, places)
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    v = MatMul(x, wv)
    kt = Transpose <perm = [0, 2, 1]> (k)
    raw = MatMul(q, kt)
    kept = Cast <to = 1> (attention_mask)
    dropped = Sub(kept, one)
    low = Mul(dropped, far)
    bias = Unsqueeze(low, axis1)
    biased = Add(raw, bias)
    weights = Softmax(biased)
    mixed = MatMul(weights, v)
    out = MatMul(mixed, wo)
    summed = Add(out, x)
    squashed = Tanh(summed)
    hidden = LayerNormalization(squashed, gain)
"""
# Each has the name and shape of an output, and the nodes that make it.
TOKENS = "last_hidden_state", "N, T, 8", "last_hidden_state = Identity(hidden)"
LAST = "sentence_embedding", "N, 8", "sentence_embedding = Gather <axis = 1> (hidden, last)"
MIXED_ROWS = (
    *TOKENS[:2],
    "all = ReduceMean(hidden, axis0) last_hidden_state = Add(hidden, all)",
)


def logits(count):
    nodes = "cls = Gather <axis = 1> (hidden, first) logits = MatMul(cls, head)"
    return "logits", f"N, {count}", nodes


def transformer(output=TOKENS, *, masks=True, shape="N, T", seed=0):
    name, dims, nodes = output
    inputs = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    sizes = {"table": len(VOCABULARY), "types": 2, "positions": POSITIONS}
    sizes |= dict.fromkeys(("wq", "wk", "wv", "wo"), WIDTH)
    weights = {
        key: floats(rows, WIDTH, seed=seed + at) / 2 for at, (key, rows) in enumerate(sizes.items())
    }
    weights |= {"head": floats(WIDTH, int(dims.split()[-1])), "gain": np.ones(WIDTH, np.float32)}
    weights |= {"one": np.float32(1), "far": np.float32(1e9 * masks)}
    weights |= {"axis0": [0], "axis1": [1], "first": 0, "last": -1}
    declared = ", ".join(f"int64[{shape}] {each}" for each in inputs)
    dims = dims.replace("N, T", shape)
    return graph(f"({declared}) => (float[{dims}] {name}) {{ {_LAYER} {nodes} }}", **weights)


def _special(token, type_id):
    return {"SpecialToken": {"id": token, "type_id": type_id}}


_FIRST = [_special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, _special("[SEP]", 0)]
TOKENIZER = {
    "version": "1.0",
    # Exports carry whatever was last used, which must not apply.
    "truncation": {"direction": "Right", "max_length": 6, "strategy": "LongestFirst", "stride": 0},
    "padding": None,
    "added_tokens": [
        dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        | {"id": at, "content": token, "special": True}
        for token, at in [*VOCABULARY.items()][:4]
    ],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": _FIRST,
        "pair": [*_FIRST, {"Sequence": {"id": "B", "type_id": 1}}, _special("[SEP]", 1)],
        "special_tokens": {
            token: {"id": token, "ids": [VOCABULARY[token]], "tokens": [token]}
            for token in ("[CLS]", "[SEP]")
        },
    },
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": VOCABULARY,
    },
}


def described(architecture="BertModel", **config):
    """The files that transformers saves."""
    config = {"model_type": "bert", "max_position_embeddings": POSITIONS} | config
    return {
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {"model_max_length": MAX_TOKENS},
        "config.json": {"architectures": [architecture], "vocab_size": len(VOCABULARY)} | config,
    }


def sentence_files(*later, **pooling):
    """The files that sentence-transformers adds. `later` names the modules after the pooling."""
    kinds = enumerate(("Transformer", "Pooling", *later))
    return {
        "modules.json": [
            {"path": f"{at}_{kind}" * bool(at), "type": kind if "." in kind else MODULE + kind}
            for at, kind in kinds
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
    }


def embedder(*later, model=None, **pooling):
    return (
        {"onnx/model.onnx": model or transformer()}
        | described()
        | sentence_files(*later, **pooling)
    )


def classifier(*labels, **config):
    files = described("BertForSequenceClassification", id2label=dict(enumerate(labels)), **config)
    return {"model.onnx": transformer(logits(len(labels)))} | files


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def text_of(length, seed=0):
    """So many words, and with its two special tokens two tokens more."""
    return " ".join(np.random.default_rng([length, seed]).choice(WORDS, length))


def alone(model, text, second=None):
    """What plain ONNX Runtime gives for one text or pair, with no padding."""
    ids = [2, *(VOCABULARY[word] for word in text.split()), 3]
    types = [0] * len(ids)
    if second is not None:
        ids += [*(VOCABULARY[word] for word in second.split()), 3]
    types += [1] * (len(ids) - len(types))
    rows = ids, [1] * len(ids), types, range(len(ids))
    session = plain_session(model)
    feeds = {
        spec.name: np.array([row]) for spec, row in zip(session.get_inputs(), rows, strict=True)
    }
    return session.run(None, feeds)[0][0]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)
