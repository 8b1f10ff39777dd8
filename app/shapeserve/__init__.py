"""Point Shapeserve at an ONNX file and get a validated, batched, fast inference API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, as it loads; its own API for the same comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from shapeserve.api.app import create_app
    from shapeserve.errors import ShapeserveError
    from shapeserve.formats.model_file import ModelType
    from shapeserve.runtime.context import Context
    from shapeserve.runtime.graph import Graph
    from shapeserve.runtime.model import Model
    from shapeserve.runtime.training.config import TrainCfg
    from shapeserve.serving.settings import Settings
    from shapeserve.tensors.selected_rows import SelectedRows
    from shapeserve.tensors.shapes import Dim, Shape
    from shapeserve.tensors.spec import InputSpec
    from shapeserve.tensors.tensor import Tensor, reshape, shape

    from . import errors

__version__ = "0.1.0"
__all__ = [
    "Context",
    "Dim",
    "Graph",
    "InputSpec",
    "Model",
    "ModelType",
    "SelectedRows",
    "Settings",
    "Shape",
    "ShapeserveError",
    "Tensor",
    "TrainCfg",
    "create_app",
    "errors",
    "reshape",
    "shape",
]

# Imported on first use: the library needs no FastAPI, and `--help` needs no engine.
_HOMES = {
    "Context": "runtime.context",
    "Dim": "tensors.shapes",
    "Graph": "runtime.graph",
    "InputSpec": "tensors.spec",
    "Model": "runtime.model",
    "ModelType": "formats.model_file",
    "SelectedRows": "tensors.selected_rows",
    "Settings": "serving.settings",
    "Shape": "tensors.shapes",
    "ShapeserveError": "errors",
    "Tensor": "tensors.tensor",
    "TrainCfg": "runtime.training.config",
    "create_app": "api.app",
    "reshape": "tensors.tensor",
    "shape": "tensors.tensor",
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
