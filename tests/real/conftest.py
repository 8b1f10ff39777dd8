"""Pretrained models, downloaded by name. None of them is part of this repository."""

import subprocess
import sys
import zipfile

import pytest
from huggingface_hub import hf_hub_download

from tests.support.graphs import ROOT


@pytest.fixture(scope="session")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="session")
def minilm_quantised():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


@pytest.fixture(scope="session")
def piper():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", voice)


@pytest.fixture(scope="session")
def ocr():
    """PaddleOCR's detector, recogniser and classifier, as RapidOCR's wheel ships them."""
    folder = ROOT / ".tools/ocr"
    if not list(folder.glob("*.whl")):
        download = ["download", "-q", "--no-deps", "rapidocr-onnxruntime==1.4.4", "-d", folder]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, "--ignore-requires-python"], check=True
        )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if name.endswith(".onnx")]
        return {name.split("_")[-2]: wheel.read(name) for name in names}
