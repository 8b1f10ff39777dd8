"""How each Ascend operator is written in ONNX. `table` says which rule serves which operator."""
