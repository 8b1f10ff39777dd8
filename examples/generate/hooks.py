"""A prompt in, its continuation out, one event for each token. Takes `?max_tokens=`."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from shapeserve.errors import InvalidRequest

POSITIONS = 1024  # the prompt and its continuation share them
MAX_CHARACTERS = 20_000

TOKENIZER = Tokenizer.from_file(Path(__file__).with_name("tokenizer.json")).compile()
END = TOKENIZER.token_to_id("<|endoftext|>")


def handle(request):
    ids, max_tokens = read_prompt(request)  # before the first event, an error still has its status
    model, text = request.models[request.model], TOKENIZER.decode_stream()
    for _ in range(max_tokens):
        token = int(model.run({"input_ids": [ids]})["logits"].argmax())
        if token == END:
            return
        # A character can span several tokens, and then comes with the last of them.
        yield {"token": token, "text": text.step(token) or ""}
        ids = [token]  # the server keeps the cache, so the model needs only what is new


def read_prompt(request):
    max_tokens = request.query.get("max_tokens", "20")
    if not re.fullmatch(r"[1-9][0-9]{0,3}", max_tokens):
        raise InvalidRequest(f"max_tokens must be a whole number from 1 to {POSITIONS - 1}")
    if not 0 < len(request.text) <= MAX_CHARACTERS:
        raise InvalidRequest(f"send a prompt of 1 to {MAX_CHARACTERS} characters as the body")
    ids = TOKENIZER.encode(request.text).ids
    if len(ids) + int(max_tokens) > POSITIONS:
        raise InvalidRequest(
            f"the prompt has {len(ids)} tokens and max_tokens is {max_tokens}, "
            f"but the model has room for {POSITIONS} in all"
        )
    return ids, int(max_tokens)
