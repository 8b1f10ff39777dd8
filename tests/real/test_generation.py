"""examples/generate: DistilGPT2 with its cache as state, against transformers' `generate`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapeserve import Client
from tests.support.environments import environment, run
from tests.support.graphs import ROOT
from tests.support.manual import ACTIVATED, check_step, example, steps
from tests.support.server import Server, refusal
from tests.support.text_exports import PACKAGES

pytestmark = pytest.mark.real

PREPARING, (STARTING, _), CALLING = steps(
    example("docs/pipelines.md", "$ python examples/generate")
)

TOKENS, END = 16, 50256
EMOJI, FINISHED = "I love it 🙂🙂🙂", "Thanks for reading! Follow me on Twitter."
PROMPTS = [
    "The best way to learn a language is",
    "Once upon a time, there was a",  # as many tokens as the first, so that they can share a batch
    "Hello",
    "東京は日本の首都です。東京は日本の",
    "Привет, мир! Привет,",
    EMOJI,
    FINISHED,
]


@pytest.fixture(scope="module")
def expected():
    program = ROOT / "tests/real/programs/generate_text.py"
    return json.loads(run(environment("transformers", PACKAGES), program, TOKENS, *PROMPTS))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "examples").symlink_to(ROOT / "examples")
    check_step(*PREPARING, cwd=folder)
    command = STARTING.removesuffix("&").split()
    with Server(None, command=command, env=ACTIVATED, cwd=folder) as server:
        yield server
    shutil.rmtree(folder)  # pytest would keep hundreds of megabytes


@pytest.fixture(scope="module")
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def generated(client, prompt, max_tokens=TOKENS):
    return list(client.events("generate", prompt, query={"max_tokens": max_tokens}))


def check(events, answer):
    assert [event["token"] for event in events] == [id for id in answer["tokens"] if id != END]
    assert "".join(event["text"] for event in events) == answer["text"]


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_tokens_and_text_are_those_of_transformers(client, expected, prompt):
    check(generated(client, prompt), expected[prompt])


def test_callers_at_once_get_what_each_would_alone_and_share_batches(server, client, expected):
    def runs_saved():
        steps, runs = (server.metric(f"batch_size_{n}", model="generate") for n in ("sum", "count"))
        return steps - runs

    prompts, before = sorted(PROMPTS * 2), runs_saved()

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(lambda prompt: generated(client, prompt), prompts))

    for prompt, events in zip(prompts, answers, strict=True):
        check(events, expected[prompt])
    assert runs_saved() > before


def test_a_character_comes_whole_with_its_last_token_or_not_at_all(client):
    assert [event["text"] for event in generated(client, EMOJI, 5)] == ["", "🙂", "", "🙂", ""]


def test_the_end_of_text_ends_the_reply(client, expected):
    assert expected[FINISHED]["tokens"] == [END]
    assert generated(client, FINISHED) == []


def test_a_stream_takes_the_same_steps_with_no_hook(client, expected):
    def continuation(answer):
        tokens, ids = [], answer["prompt"]
        with client.stream("generate") as stream:
            for _ in answer["tokens"]:
                ids = [stream.predict({"input_ids": np.int64([ids])})["logits"].argmax()]
                tokens += ids
        return tokens

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        found = list(threads.map(continuation, expected.values()))

    assert found == [answer["tokens"] for answer in expected.values()]


def test_callers_see_none_of_the_cache(server):
    info = server.info("generate")

    assert [each["name"] for each in info["inputs"] + info["outputs"]] == ["input_ids", "logits"]
    assert [each["shape"] for each in info["state_tensors"]] == [[-1, 12, 0, 64]] * 12


def test_a_prompt_may_take_all_the_room_that_its_continuation_leaves(client):
    assert len(generated(client, " a" * 1022, 2)) == 2


@pytest.mark.parametrize(
    ("body", "max_tokens", "why"),
    [
        pytest.param(b"", 1, "send a prompt of 1 to", id="empty"),
        pytest.param(b"a" * 20_001, 1, "20000 characters", id="huge"),
        pytest.param(b"caf\xe9", 1, "UTF-8", id="latin-1"),
        pytest.param(b" a" * 1023, 2, "has 1023 tokens and max_tokens is 2", id="long"),
        *((b"Hello", count, "max_tokens must be") for count in (0, -1, 1.5, "many", "")),
    ],
)
def test_a_bad_request_is_refused_before_any_event(server, body, max_tokens, why):
    reply = server.post("/models/generate/invoke", content=body, params={"max_tokens": max_tokens})

    assert why in refusal(reply, 400, "invalid_request")["error"]


def test_the_manuals_call_works(server):
    check_step(*CALLING, port=server.port)
