"""Sentences in, one embedding of length 1 for each out. Their dot product is their similarity."""

from pathlib import Path

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from shapeserve.errors import InvalidRequest

MAX_SENTENCES = 256
MAX_CHARACTERS = 10_000  # far more than fit in the tokens that are kept

TOKENIZER = Tokenizer.from_file(Path(__file__).with_name("tokenizer.json")).compile()
TRUNCATION = Truncation(max_length=256)
# Only requests of one length share a batch. The mask keeps the padding out of the answer.
PADDING = Padding(pad_to_multiple_of=16)


def preprocess(request):
    match request.json:
        case {"sentences": [*sentences]} if all(isinstance(text, str) for text in sentences):
            if not 1 <= len(sentences) <= MAX_SENTENCES:
                raise InvalidRequest(f"send 1 to {MAX_SENTENCES} sentences")
        case _:
            raise InvalidRequest('the body must be like {"sentences": ["One.", "Another."]}')
    # JSON can spell half of a surrogate pair, which the tokenizer refuses.
    texts = [text[:MAX_CHARACTERS].encode(errors="replace").decode() for text in sentences]
    encodings = TOKENIZER.encode_batch(texts, padding=PADDING, truncation=TRUNCATION)
    return {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
        "token_type_ids": [encoding.type_ids for encoding in encodings],
    }


def postprocess(outputs, request):
    mask = request.inputs["attention_mask"][..., None].astype(np.float32)
    summed = (outputs["last_hidden_state"] * mask).sum(axis=1)
    return {"embeddings": summed / np.linalg.norm(summed, axis=1, keepdims=True)}
