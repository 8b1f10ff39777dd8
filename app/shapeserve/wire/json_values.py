"""A program's own values as JSON, with arrays and numpy scalars anywhere among them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from shapeserve.tensors.dtypes import parse_dtype
from shapeserve.wire.json_reply import encode_data

_PLAIN = (str, int, bool, type(None))


def dump_values(document: Any) -> bytes:
    """Raises TypeError, or DtypeMismatch for an array, if JSON cannot hold something."""
    return orjson.dumps(_plain(document), option=orjson.OPT_NON_STR_KEYS)


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {
            key.item() if isinstance(key, np.generic) else key: _plain(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "OSUT":
            return _plain(array.tolist())
        return encode_data(array.astype(parse_dtype(array.dtype).numpy, copy=False))
    return value
