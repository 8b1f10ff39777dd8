"""Find the files that transformers and sentence-transformers save beside a text model."""

import re
from collections.abc import Sequence
from pathlib import Path

from shapeserve.files import list_folder, stamp
from shapeserve.tasks.files import CONFIG_FILE, folder_with

TOKENIZER_FILE, MODULES_FILE = "tokenizer.json", "modules.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
MODULE_WEIGHTS = "model.safetensors"
# Paths from the model's folder. A module has a folder such as 1_Pooling.
SENTENCE_FILE = re.compile(
    r"(modules|config_sentence_transformers|sentence_[\w-]+_config|\d+_\w+/config)\.json"
    r"|\d+_Dense/model\.safetensors"
)

_OWN_FILES = (TOKENIZER_FILE, CONFIG_FILE, TOKENIZER_CONFIG_FILE)


def find_text_files(folders: Sequence[Path]) -> tuple[Path, ...]:
    """From the first of a model's folders that has a tokenizer, which comes first in the result."""
    folder = folder_with(folders, TOKENIZER_FILE)
    if folder is None or stamp(folder / CONFIG_FILE) is None:
        return ()
    entries = list_folder(folder)
    inner = (path for entry in entries if entry.name[0].isdigit() for path in list_folder(entry))
    paths = [path for path in (*entries, *inner) if SENTENCE_FILE.fullmatch(_name(path, folder))]
    return tuple(filter(stamp, (*(folder / name for name in _OWN_FILES), *paths)))


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()
