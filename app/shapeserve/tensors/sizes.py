"""The memory that tensors take."""

import numpy as np

from shapeserve.tensors.dtypes import STRING, Array
from shapeserve.tensors.signature import Tensors

_SAMPLED_STRINGS = 1 << 16


def size_of(values: Tensors) -> int:
    size = 0
    for value in values.values():
        if isinstance(value, np.ndarray):
            size += _text_bytes(value) if value.dtype.hasobject else value.nbytes
        elif isinstance(value, list):
            size += sum(map(_item_bytes, value))
    return size


def _item_bytes(item: object) -> int:
    if isinstance(item, str | tuple):  # a text, or a pair of them
        return len(item) if isinstance(item, str) else sum(map(_item_bytes, item))
    return getattr(item, "nbytes", 0)


def _text_bytes(strings: Array) -> int:
    step = strings.size // _SAMPLED_STRINGS + 1
    return strings.size * STRING.element_bytes + step * sum(map(len, strings.flat[::step]))
