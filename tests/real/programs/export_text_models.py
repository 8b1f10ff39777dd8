"""Export text models to ONNX, each beside its own library's answers. Needs sentence-transformers.

python export_text_models.py FOLDER [NAME ...]
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PARAGRAPHS = [part for part in topics["execmodel"].split("\n\n") if 20 < len(part) < 400]
QUERY = "How are names resolved?"
TEXTS = [
    "Hi",
    "The cat sits outside.",
    "  Spaces   before,\tbetween\nand after.  ",
    "UPPER case, Ångström, naïve café and ﬁne ligatures",
    "東京は日本の首都です。Привет, мир! مرحبا 🙂",
    "A text may spell [SEP], [PAD], <pad> or </s>.",
    " ",
    *PARAGRAPHS[:6],
]
LONG = " ".join(PARAGRAPHS * 3)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 64, "initializer_range": 0.2}
USUAL = ("input_ids", "attention_mask")
TYPED = (*USUAL, "token_type_ids")
PLACED = (*USUAL, "position_ids")


class Wrapper(torch.nn.Module):
    def __init__(self, model, inputs, output):
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *tensors):
        feeds = dict(zip(self.inputs, tensors, strict=True))
        if self.output == "sentence_embedding":
            return self.model(feeds)[self.output]
        return self.model(**feeds)[self.output]


def export(model, folder, inputs, output, dynamo=False):
    ids = torch.randint(5, 100, (2, 9))
    made = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": ids * 0}
    made["position_ids"] = torch.arange(2, 11).repeat(2, 1)
    made["attention_mask"][1, 6:] = 0
    axes = {0: "batch", 1: "length"}
    shapes = (
        {"dynamic_shapes": ((axes,) * len(inputs),)}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(inputs, axes), "opset_version": 17}
    )
    (folder / "onnx").mkdir()
    torch.onnx.export(
        Wrapper(model, inputs, output).eval(),
        tuple(made[name] for name in inputs),
        folder / "onnx/model.onnx",
        input_names=list(inputs),
        output_names=[output],
        dynamo=dynamo,
        **shapes,
    )
    (folder / "model.safetensors").unlink()


def embedder(model, inputs, folder, output="last_hidden_state", dynamo=False):
    model = SentenceTransformer(model) if isinstance(model, str) else model(folder)
    model.save(str(folder), create_model_card=False)
    encode = partial(model.encode, batch_size=1)
    answers = {"embed": encode(TEXTS).tolist(), "long": encode(LONG).tolist()}
    if model.prompts.get("query"):
        answers["query"] = encode(TEXTS, prompt_name="query").tolist()
    whole = output == "sentence_embedding"
    export(model if whole else model[0].auto_model, folder, inputs, output, dynamo)
    return answers


def small(kind, tokenizer, pooling, *later, include_prompt=True, config=(), **options):
    """A real architecture and tokenizer, with few and random weights."""

    def make(folder):
        words = transformers.AutoTokenizer.from_pretrained(tokenizer)
        if words.pad_token is None:
            words.pad_token, words.padding_side = words.eos_token, "left"
        sizes = SMALL | {"vocab_size": len(words), "pad_token_id": words.pad_token_id}
        made = transformers.AutoConfig.for_model(kind, **sizes, **dict(config), use_cache=False)
        transformers.AutoModel.from_config(made).save_pretrained(folder)
        words.save_pretrained(folder)
        first = modules.Transformer(str(folder), max_seq_length=200)
        pool = modules.Pooling(32, pooling, include_prompt=include_prompt)
        return SentenceTransformer(modules=[first, pool, *later], **options)

    return make


def reranker(folder):
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    model.save(str(folder), create_model_card=False)
    pairs = [(QUERY, text) for text in (*TEXTS, LONG)]
    answers = {
        "rerank": model.predict(pairs, batch_size=1, activation_fn=torch.nn.Sigmoid()).tolist(),
        "raw": model.predict(pairs, batch_size=1).tolist(),
    }
    export(model.model, folder, TYPED, "logits")
    return answers


def classifier(folder):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = transformers.pipeline("text-classification", name, top_k=None)
    pipeline.save_pretrained(folder)
    answers = {"classify": pipeline(TEXTS)}
    export(pipeline.model, folder, USUAL, "logits")
    return answers


torch.manual_seed(0)
PROMPTS = {"prompts": {"query": "Find this: ", "document": "Passage: "}}
MODELS = {
    "minilm": partial(embedder, MINILM, TYPED, dynamo=True),
    "mpnet": partial(embedder, "sentence-transformers/all-mpnet-base-v2", USUAL),
    "multilingual": partial(embedder, MULTILINGUAL, TYPED),
    "reranker": reranker,
    "classifier": classifier,
    "xlm-r": partial(
        embedder, small("xlm-roberta", "FacebookAI/xlm-roberta-base", "cls", **PROMPTS), PLACED
    ),
    "decoder": partial(
        embedder,
        small(
            "qwen3",
            "distilbert/distilgpt2",
            "lasttoken",
            modules.Normalize(),
            config={"num_key_value_heads": 2, "head_dim": 8},
            **PROMPTS,
        ),
        PLACED,
    ),
    "dense": partial(
        embedder,
        small(
            "bert",
            MINILM,
            ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"),
            modules.Dense(160, 24),
            modules.Normalize(),
            modules.Dense(24, 8, bias=False, activation_function=None),
            include_prompt=False,
            default_prompt_name="document",
            **PROMPTS,
        ),
        TYPED,
    ),
    "pooled": partial(
        embedder,
        small("distilbert", MINILM, "mean", modules.Dense(32, 16), modules.Normalize()),
        USUAL,
        output="sentence_embedding",
    ),
}

if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        folder = Path(sys.argv[1], name)
        shutil.rmtree(folder, ignore_errors=True)
        answers = MODELS[name](folder) | {"texts": TEXTS, "long_text": LONG, "question": QUERY}
        (folder / "answers.txt").write_text(json.dumps(answers))
