"""Real text models as ONNX, each with its own library's answers. Exported once, and then kept."""

import json

from tests.support.environments import environment, run
from tests.support.graphs import ROOT

EXPORTS = ROOT / ".tools/text-models"
PACKAGES = ["torch==2.13.0", "sentence-transformers==6.3.0", "transformers==5.27.1", "onnxscript"]


def export(*names):
    if missing := [name for name in names if not (EXPORTS / name / "answers.txt").exists()]:
        program = ROOT / "tests/real/programs/export_text_models.py"
        run(environment("transformers", PACKAGES), program, EXPORTS, *missing, seconds=1800)


def answers(name):
    return json.loads((EXPORTS / name / "answers.txt").read_text())
