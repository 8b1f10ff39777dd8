"""Silero VAD, served with `[state]` alone, against the engine with the state carried by hand."""

import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.sync.client import connect

from tests.support.environments import run
from tests.support.graphs import ROOT, plain_session
from tests.support.manual import example
from tests.support.pipelines import sequence, with_settings
from tests.support.server import Server, folder_of, output

pytestmark = pytest.mark.real

RATE, CONTEXT, CHUNK, STEPS = 16000, 64, 512, 40
STREAMS, SEQUENCES = 64, 8
# The first three formants of five vowels, in hertz.
VOWELS = [
    (730, 1090, 2440),
    (270, 2290, 3010),
    (530, 1840, 2480),
    (570, 840, 2410),
    (300, 870, 2240),
]


@pytest.fixture(scope="module")
def silero():
    folder = ROOT / ".tools/silero"
    if not list(folder.glob("*.whl")):
        run(sys.executable, "-m", "pip", "download", "--no-deps", "silero-vad==6.3", "-d", folder)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.read("silero_vad/data/silero_vad.onnx")


@pytest.fixture(scope="module")
def server(tmp_path_factory, silero):
    folder = folder_of(tmp_path_factory.mktemp("voice"), vad=silero)
    with Server(with_settings(folder, vad='state.state = "stateN"'), "--workers", 2) as server:
        yield server


@pytest.fixture(scope="module")
def alone(silero):
    session = plain_session(silero)

    def probabilities(frames):
        state, found = np.zeros((2, 1, 128), np.float32), []
        for frame in frames:
            feeds = {"input": frame[None], "state": state, "sr": np.array(RATE)}
            probability, state = session.run(["output", "stateN"], feeds)
            found.append(probability.item())
        return found

    return probabilities


def syllable(rng):
    """The harmonics of a falling pitch, under formants that glide from one vowel to another."""
    seconds = np.arange(rng.integers(2400, 4000)) / RATE
    pitch = rng.uniform(100, 200) * (1 - rng.uniform(0.5, 1.2) * seconds)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = np.linspace(*rng.choice(VOWELS, 2, replace=False), seconds.size)
    sound = sum(
        np.sin(n * phase) / n * (1 / (1 + ((n * pitch[:, None] - formants) / 90) ** 2)).sum(1)
        for n in range(1, 30)
    )
    return 0.3 * sound / abs(sound).max() * np.hanning(seconds.size) ** 0.5


def utterance(seed):
    """Three syllables between silences, as frames that start with the end of the one before."""
    rng = np.random.default_rng(seed)
    audio, start = rng.normal(0, 0.002, STEPS * CHUNK), rng.integers(1000, 4000)
    speech = np.concatenate([syllable(rng) for _ in range(3)])
    audio[start : start + speech.size] += speech
    audio = np.float32(np.round(np.pad(audio, (CONTEXT, 0)) * 32768) / 32768)  # exact in 16 bits
    return np.lib.stride_tricks.sliding_window_view(audio, CONTEXT + CHUNK)[::CHUNK]


@pytest.fixture(scope="module")
def utterances():
    return [utterance(seed) for seed in range(STREAMS + SEQUENCES)]


def over_websockets(server, utterances):
    """All are open at once, and each has a frame in flight. Every other one sends pcm16."""
    url, found = f"ws://127.0.0.1:{server.port}/models/vad/stream?input.sr={RATE}", []
    with ExitStack() as stack:
        streams = [
            stack.enter_context(connect(url + "&encoding=pcm16" * (at % 2), proxy=None))
            for at in range(len(utterances))
        ]
        for frames in zip(*utterances, strict=True):
            for at, (stream, frame) in enumerate(zip(streams, frames, strict=True)):
                stream.send((np.int16(frame * 32768) if at % 2 else frame).tobytes())
            replies = [json.loads(stream.recv(60)) for stream in streams]
            found.append([reply["outputs"]["output"]["data"][0][0] for reply in replies])
    return np.transpose(found)


def over_http(server, id, frames):
    """A new connection for each step, so that either worker may get it."""
    found = []
    for at, frame in enumerate(frames):
        step = sequence(id, start=at == 0, end=at == STEPS - 1)
        body = {"inputs": {"input": [frame.tolist()], "sr": RATE}, "sequence": step}
        reply = server.post("/models/vad/predict", json=body, headers={"connection": "close"})
        found.append(output(reply, "output").item())
    return found


def test_interleaved_streams_and_sequences_equal_each_run_alone(server, alone, utterances):
    with ThreadPoolExecutor(SEQUENCES) as threads:
        sequences = [
            threads.submit(over_http, server, f"call-{at}", frames)
            for at, frames in enumerate(utterances[STREAMS:])
        ]
        found = [*over_websockets(server, utterances[:STREAMS]), *(s.result() for s in sequences)]

    np.testing.assert_allclose(found, [alone(frames) for frames in utterances], atol=1e-4)


def test_the_audio_would_show_a_lost_or_mixed_up_state(alone, utterances):
    for frames in utterances:
        carried, afresh = alone(frames), [alone([frame])[0] for frame in frames]

        assert min(carried) < 0.1 < 0.9 < max(carried)
        assert abs(np.subtract(carried, afresh)).max() > 0.05


def test_callers_see_the_audio_and_its_rate_but_not_the_state(server):
    info = server.info("vad")

    assert [each["name"] for each in info["inputs"] + info["outputs"]] == ["input", "sr", "output"]
    assert info["state_tensors"] == [
        {"input": "state", "output": "stateN", "dtype": "float32", "shape": [2, -1, 128]}
    ]


def test_its_example_runs(server):
    reply = server.post("/models/vad/predict", json=server.get("/models/vad/example").json())

    assert 0 <= output(reply, "output").item() <= 1


def test_the_manuals_loop_gives_the_same(server, alone, utterances):
    frames = utterances[0]
    names = {"audio": frames[:, CONTEXT:].ravel()}
    code = example("docs/streams.md", "import json")

    exec(code.replace("localhost:8000", f"127.0.0.1:{server.port}"), names)

    np.testing.assert_allclose(names["probabilities"], alone(frames), atol=1e-4)
