"""Send a model: a file as it is, and a folder as a tar archive."""

import os
import re
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shapeserve.client.bodies import Source, opened

# A Hub snapshot also has the weights for other libraries, and other exports of the same model.
_OTHER_WEIGHTS = re.compile(
    r"(pytorch_model|model|tf_model|flax_model|rust_model)[-\w]*\.(safetensors|h5|msgpack|ot)"
    r"|pytorch_model[-\w]*\.bin|openvino|onnx/model_\w+\.onnx(_data)?"
)


@contextmanager
def model_content(source: Source) -> Iterator[bytes | IO[bytes]]:
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
        with opened(source) as content:
            yield content
        return
    has_choice = Path(source, "onnx/model.onnx").exists()

    def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = entry.name.removeprefix("./")
        is_other = _OTHER_WEIGHTS.fullmatch(name) and (has_choice or "/" not in name)
        return None if is_other or Path(name).name.startswith(".") else entry

    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w", dereference=True) as tar:
            tar.add(source, ".", filter=wanted)
        file.seek(0)
        yield file
