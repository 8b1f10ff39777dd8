"""Store what a load found out about a model, without its engine, its files or its key."""

import io
import pickle
from typing import Any

from shapeserve.engine import Engine
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.onnx_file import Cipher
from shapeserve.runtime.context import Context
from shapeserve.tasks.text.tokenizer import Tokenizer
from shapeserve.tensors.dtypes import DTYPES, DType

_DTYPES = {dtype.name: dtype for dtype in DTYPES}  # they are compared by identity
# A pickle may call anything that it names, so it may name only these classes of values.
_PACKAGES = (
    *(f"shapeserve.{name}" for name in ("errors", "tensors", "graph", "runtime", "tasks")),
    *(f"shapeserve.serving.{name}" for name in ("config", "lifecycle", "sources")),
    *("shapeserve.serving.state.schema", "shapeserve.serving.sequences.state"),
    *("ml_dtypes", "onnx.onnx_ml_pb2"),
)
_NAMES = {
    "builtins": {"range", "set", "frozenset"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def dumps(value: object) -> bytes:
    _Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    """Each engine, model file, context, cipher and tokenizer is None, for the caller to fill in."""
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, DType):
            return value.name
        return "" if isinstance(value, Engine | ModelFile | Context | Cipher | Tokenizer) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> DType | None:
        return _DTYPES[name] if name else None

    def find_class(self, module: str, name: str) -> Any:
        if name in _NAMES.get(module, ()):
            return super().find_class(module, name)
        if module.startswith(_PACKAGES):
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a model")
