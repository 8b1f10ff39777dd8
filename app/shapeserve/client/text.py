"""Read the replies of the text routes."""

from base64 import b64decode
from collections.abc import Iterable
from typing import Any

import httpx
import numpy as np

from shapeserve.tensors.dtypes import Array


def listed(texts: str | Iterable[Any]) -> list[Any]:
    """Also takes an array or a column."""
    return [texts] if isinstance(texts, str) else [_plain(text) for text in texts]


def _plain(text: Any) -> Any:
    return str(text) if isinstance(text, str) else text  # NumPy has a subclass


def vectors(reply: httpx.Response) -> Array:
    items = reply.json()["data"]
    return np.stack([np.frombuffer(b64decode(item["embedding"]), "<f4") for item in items])


def results(reply: httpx.Response) -> list[Any]:
    return list(reply.json()["results"])
