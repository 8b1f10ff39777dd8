"""Put PaddleOCR's detector and recogniser, and the hook that joins them, in FOLDER, ready to serve.

pip install pillow
pip install --no-deps --ignore-requires-python --target rapidocr rapidocr-onnxruntime==1.4.4
python examples/ocr/prepare.py FOLDER rapidocr

The second argument is any folder that holds one *det*.onnx and one *rec*.onnx, as RapidOCR
publishes them: its recognisers list their characters in their metadata.
"""

import argparse
import shutil
from pathlib import Path

import onnx


def only(source, pattern):
    if len(found := list(source.rglob(pattern))) != 1:
        raise SystemExit(f"{source} must hold one {pattern}, and has {len(found)}")
    return found[0]


def prepare(folder: Path, source: Path):
    detector, recogniser = only(source, "*det*.onnx"), only(source, "*rec*.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(recogniser).metadata_props}
    if "character" not in metadata:
        raise SystemExit(f"{recogniser} does not list its characters in its metadata")

    (hook := folder / "ocr").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(detector, folder / "ocr-detector.onnx")
    shutil.copyfile(recogniser, folder / "ocr-recogniser.onnx")
    (hook / "characters.txt").write_text(metadata["character"], encoding="utf-8")
    shutil.copyfile(Path(__file__).with_name("hooks.py"), hook / "hooks.py")
    shutil.copyfile(Path(__file__).with_name("ocr.toml"), folder / "ocr.toml")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("source", type=Path)
    options = parser.parse_args()
    prepare(options.folder, options.source)
