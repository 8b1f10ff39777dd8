"""Find the files that transformers and timm save beside an image model."""

from collections.abc import Sequence
from pathlib import Path

from shapeserve.files import stamp
from shapeserve.tasks.files import CONFIG_FILE, folder_with

PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # of a model that has a tokenizer too
NEEDS_DESCRIPTION = (
    f"that needs a {PREPROCESSOR_FILE} or timm's {CONFIG_FILE} beside it, or a table "
    "[inputs.NAME.image] in its settings file"
)


def find_image_files(folders: Sequence[Path]) -> tuple[Path, ...]:
    """From the first of a model's folders that describes a processor, or else that has a config."""
    names = PREPROCESSOR_FILE, PROCESSOR_FILE
    folder = folder_with(folders, *names) or folder_with(folders, CONFIG_FILE)
    return tuple(filter(stamp, (folder / name for name in (*names, CONFIG_FILE)))) if folder else ()
