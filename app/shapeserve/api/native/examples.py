"""A working request for a loaded model, and a JSON Schema for its requests."""

from typing import Any

import numpy as np

from shapeserve.api.native.schemas import SequenceRequest
from shapeserve.errors import NotFound
from shapeserve.runtime.samples import Sample
from shapeserve.serving.pipelines.served_pipeline import Served
from shapeserve.tensors.dtypes import widen
from shapeserve.tensors.signature import TensorSpec, Value

_MAX_SPELT_OUT = 256
_JSON_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "string": "string"}


def example_body(served: Served, sample: Sample, spell_out: int = _MAX_SPELT_OUT) -> dict[str, Any]:
    """Raises NotFound if no made-up input ran. Its `inputs` then only fit the signature."""
    feeds = sample.feeds()
    names = (spec.name for spec in served.signature.main_inputs if spec.name in feeds)
    inputs = {name: _example(feeds[name], spell_out) for name in names}
    if sample.failure is not None:
        raise NotFound(
            f"model {served.id!r} has no example, since no made-up input ran: {sample.failure}",
            hint="send inputs of your own",
            inputs=inputs,
        )
    sequence = {"sequence": {"start": True, "end": True}} if served.is_stateful else {}
    return {"inputs": inputs, **sequence}


def _example(value: Value, spell_out: int) -> Any:
    if isinstance(value, list):
        return [_example(item, spell_out) for item in value]
    if not isinstance(value, np.ndarray):
        return {str(key): item for key, item in value.items()}
    if not value.size:
        return {"shape": list(value.shape), "data": []}
    if value.size <= spell_out or any(value.strides):  # the elements may differ
        return widen(value).tolist()
    return {"shape": list(value.shape), "fill": widen(value.flat[:1]).tolist()[0]}


def request_schema(served: Served) -> dict[str, Any]:
    signature = served.signature
    inputs = {
        "type": "object",
        "properties": {name: _tensor_schema(spec) for name, spec in signature.inputs.items()},
        "required": [spec.name for spec in signature.inputs.values() if not spec.optional],
        "additionalProperties": False,
    }
    outputs = {"type": "array", "items": {"type": "string", "enum": list(signature.outputs)}}
    sequence = {"sequence": SequenceRequest.model_json_schema()} if served.is_stateful else {}
    properties = {"inputs": inputs, "outputs": outputs, "version": {"type": "string"}}
    return {
        "type": "object",
        "properties": properties | sequence,
        "required": ["inputs", *sequence],
    }


def _tensor_schema(spec: TensorSpec) -> dict[str, Any]:
    element: dict[str, Any] = {"type": _JSON_TYPES[spec.dtype.kind]}
    if spec.kind == "map":
        return {"type": "object", "additionalProperties": element}
    nested = element if spec.shape.dims is not None else {"type": ["array", element["type"]]}
    for dim in reversed(spec.shape.dims or ()):
        nested = {"type": "array", "items": nested, "minItems": dim.low}
        if dim.high is not None:
            nested["maxItems"] = dim.high
    with_shape = {
        "type": "object",
        "properties": {
            "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
            "data": {"type": "array", "description": "Flat or nested."},
            "fill": {**element, "description": "One value for every element, in place of data."},
        },
        "required": ["shape"],
    }
    tensor = {"description": f"{spec.dtype} {spec.shape}", "anyOf": [nested, with_shape]}
    return tensor if spec.kind == "tensor" else {"type": "array", "items": tensor}
