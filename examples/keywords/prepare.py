"""Put MiniLM, its tokenizer and its hooks in FOLDER/keywords, ready to serve.

pip install huggingface-hub 'tokenizers>=1'
python examples/keywords/prepare.py FOLDER
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def prepare(folder):
    own = [Path(__file__).with_name(name) for name in ("hooks.py", "keywords.toml")]
    fetched = [Path(hf_hub_download(REPOSITORY, n)) for n in ("tokenizer.json", "onnx/model.onnx")]

    folder.mkdir(parents=True, exist_ok=True)
    for file in (*own, *fetched):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    prepare(parser.parse_args().folder / "keywords")
