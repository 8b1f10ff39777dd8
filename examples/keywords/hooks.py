"""A text in, its keywords out: the words whose own vectors are nearest to the whole text's."""

import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from shapeserve.errors import InvalidRequest

MAX_CHARACTERS, MAX_TOKENS = 10_000, 512
KEYWORDS, LEAST_LETTERS = 3, 4

TOKENIZER = Tokenizer.from_file(Path(__file__).with_name("tokenizer.json")).compile()
START, END = TOKENIZER.token_to_id("[CLS]"), TOKENIZER.token_to_id("[SEP]")


def preprocess(request):
    if len(request.text) > MAX_CHARACTERS:
        raise InvalidRequest(f"send at most {MAX_CHARACTERS} characters")
    words = re.findall(r"\w+|\S", request.text.lower())
    # Word by word, so that each token's word is known.
    pieces = TOKENIZER.encode_batch(words, add_special_tokens=False, padding=None, truncation=None)
    ids = np.array([[START, *(id for piece in pieces for id in piece.ids), END]])
    if not 2 < ids.size <= MAX_TOKENS:
        raise InvalidRequest(f"send a text of up to {MAX_TOKENS} tokens, and not {ids.size}")
    request.state["words"] = np.repeat(words, [len(piece) for piece in pieces])
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def postprocess(outputs, request):
    [tokens], words = outputs["last_hidden_state"], request.state["words"]
    whole = unit(tokens.mean(0))
    scores = {
        word: unit(tokens[1:-1][words == word].mean(0)) @ whole
        for word in dict.fromkeys(words.tolist())
        if len(word) >= LEAST_LETTERS
    }
    best = sorted(scores, key=scores.get, reverse=True)[:KEYWORDS]
    return {"keywords": [{"word": word, "score": scores[word]} for word in best]}


def unit(vector):
    return vector / np.linalg.norm(vector)
