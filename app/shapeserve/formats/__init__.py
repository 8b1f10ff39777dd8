"""From the bytes of a model file to an ONNX graph."""
