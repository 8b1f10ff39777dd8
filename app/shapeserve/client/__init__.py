"""The Python client. It needs neither the server's packages nor ONNX Runtime."""

from shapeserve.client.calls import Client

__all__ = ["Client"]
