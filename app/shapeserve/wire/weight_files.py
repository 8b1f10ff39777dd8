"""Named arrays as `.npz` or safetensors."""

from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from shapeserve.errors import InvalidRequest, quote
from shapeserve.tensors.dtypes import Array, parse_dtype
from shapeserve.wire.limits import Limits
from shapeserve.wire.numpy_files import read_npz

_SAFETENSORS_DTYPES = {"F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16"}


def read_weights_file(body: bytes, limits: Limits) -> dict[str, Array]:
    if body[8:9] == b"{":
        arrays = _read_safetensors(body)
    elif body.startswith(b"PK"):
        arrays = read_npz(body, limits)
    else:
        raise InvalidRequest("weights are an .npz or a safetensors file; pickles are never read")
    if not arrays:
        raise InvalidRequest("the file holds no weights")
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def _read_safetensors(body: bytes) -> dict[str, Array]:
    arrays = {}
    try:
        for name, tensor in safetensors.deserialize(body):  # type: ignore[no-untyped-call]
            if tensor["dtype"] not in _SAFETENSORS_DTYPES:
                raise ValueError(f"{quote(name)} is {tensor['dtype']}, and weights are floats")
            dtype = parse_dtype(_SAFETENSORS_DTYPES[tensor["dtype"]]).numpy
            arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    except (safetensors.SafetensorError, ValueError) as error:
        raise InvalidRequest(f"cannot read the safetensors file: {str(error)[:200]}") from error
    return arrays


def write_safetensors(arrays: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(a, order="C") for name, a in arrays.items()})
