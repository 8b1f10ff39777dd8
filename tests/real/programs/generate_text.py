"""Print, as JSON, DistilGPT2's greedy continuation of each prompt. Needs transformers.

python generate_text.py MAX_TOKENS PROMPT ...
"""

import json
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
model = AutoModelForCausalLM.from_pretrained(REPOSITORY)


def continuation(prompt, max_tokens):
    given = tokenizer(prompt, return_tensors="pt")
    [ids] = model.generate(**given, max_new_tokens=max_tokens, do_sample=False).tolist()
    count = given["input_ids"].shape[1]
    text = tokenizer.decode(
        ids[count:], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return {"prompt": ids[:count], "tokens": ids[count:], "text": text}


print(json.dumps({prompt: continuation(prompt, int(sys.argv[1])) for prompt in sys.argv[2:]}))
