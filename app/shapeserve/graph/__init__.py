"""From an ONNX graph to a fact about it, or to a new graph."""
