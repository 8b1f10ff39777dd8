"""Convert MindSpore's MindIR to ONNX, with no MindSpore installed."""

from shapeserve.formats.mindir.convert import mindir_to_onnx
from shapeserve.formats.mindir.reader import is_mindir

__all__ = ["is_mindir", "mindir_to_onnx"]
