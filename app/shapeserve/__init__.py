"""Point Shapeserve at an ONNX file and get a validated, batched, fast inference API."""

import os
from importlib import import_module
from typing import Any

# ONNX Runtime reads this once, as it loads; its own API for the same comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Context",
    "Dim",
    "Graph",
    "HookReply",
    "HookRequest",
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
    "Client": "client",
    "Context": "runtime.context",
    "Dim": "tensors.shapes",
    "Graph": "library.graph",
    "HookReply": "api.native.hook_messages",
    "HookRequest": "api.native.hook_messages",
    "InputSpec": "tensors.spec",
    "Model": "library.model",
    "ModelType": "formats.model_file",
    "SelectedRows": "tensors.selected_rows",
    "Settings": "serving.config.settings",
    "Shape": "tensors.shapes",
    "ShapeserveError": "errors",
    "Tensor": "tensors.tensor",
    "TrainCfg": "runtime.training.config",
    "create_app": "api.app",
    "reshape": "tensors.tensor",
    "shape": "tensors.tensor",
}


def __getattr__(name: str) -> Any:
    if name == "errors":
        return import_module("shapeserve.errors")
    if name not in _HOMES:
        raise AttributeError(f"module 'shapeserve' has no attribute {name!r}")
    return getattr(import_module(f"shapeserve.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
