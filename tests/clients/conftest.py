"""Each client has an environment of its own, since their protobuf modules cannot be together."""

from pathlib import Path

import pytest

from tests.support.environments import environment, run
from tests.support.graphs import ROOT

PROGRAMS = Path(__file__).parent / "programs"
TRITON = "tritonclient[http,grpc]==2.75.0"
PACKAGES = {
    "triton": [TRITON],
    "kserve": ["kserve==0.21.0"],
    "mindspore": ["mindspore==2.10.0", "numpy<2"],
    "text": [
        "openai==3.76.1",
        "cohere==7.4.0",
        "huggingface-hub==2.8.0",
        "langchain-openai==1.8.11",
        "llama-index-embeddings-openai==0.6.0",
        "llama-index-embeddings-text-embeddings-inference==0.6.0",
        "llama-index-postprocessor-tei-rerank==0.6.0",
    ],
    "together": [TRITON, "--editable", f"{ROOT}[grpc]"],
}


@pytest.fixture(scope="session")
def python_with():
    return lambda name: environment(f"clients/{name}", PACKAGES[name])


@pytest.fixture(scope="session")
def run_program(python_with):
    """Runs one of programs/, which assert for themselves, and gives what it printed."""
    return lambda name, program, *arguments: run(python_with(name), PROGRAMS / program, *arguments)
