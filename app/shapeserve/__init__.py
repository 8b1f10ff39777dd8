"""Point Shapeserve at an ONNX file and get a validated, batched, fast inference API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, as it loads; its own API for the same comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from shapeserve.api.app import create_app
    from shapeserve.errors import ShapeserveError
    from shapeserve.runtime.context import Context, ModelType
    from shapeserve.runtime.model import Model
    from shapeserve.serving.settings import Settings
    from shapeserve.tensors.spec import InputSpec
    from shapeserve.tensors.tensor import Tensor

    from . import errors

__version__ = "0.1.0"
__all__ = [
    "Context",
    "InputSpec",
    "Model",
    "ModelType",
    "Settings",
    "ShapeserveError",
    "Tensor",
    "create_app",
    "errors",
]

# Imported on first use: the library needs no FastAPI, and `--help` needs no engine.
_HOMES = {
    "Context": "runtime.context",
    "InputSpec": "tensors.spec",
    "Model": "runtime.model",
    "ModelType": "runtime.context",
    "Settings": "serving.settings",
    "ShapeserveError": "errors",
    "Tensor": "tensors.tensor",
    "create_app": "api.app",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "errors":
            return import_module("shapeserve.errors")
        if name not in _HOMES:
            raise AttributeError(f"module 'shapeserve' has no attribute {name!r}")
        return getattr(import_module(f"shapeserve.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
