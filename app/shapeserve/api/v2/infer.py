"""The parts of an Open Inference request that REST and gRPC share."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shapeserve.api.core.envelopes import read_envelope
from shapeserve.api.core.handler import Call
from shapeserve.api.core.sequence_options import sequence_options
from shapeserve.api.v2.classification import classify
from shapeserve.api.v2.envelopes import (
    InferRequest,
    OutputParameters,
    TensorParameters,
)
from shapeserve.api.v2.shared_memory import named_region
from shapeserve.errors import InvalidRequest
from shapeserve.serving.servable import Servable
from shapeserve.serving.shared_memory import Region
from shapeserve.tensors.convert import cast
from shapeserve.tensors.dtypes import STRING, Array, parse_dtype
from shapeserve.tensors.signature import Tensors, TensorSpec
from shapeserve.wire.binary import decode_block, view_block
from shapeserve.wire.json_tensors import declared_dtype, declared_shape

Tensor = dict[str, Any]  # as in the protocol's JSON

_BYTE = parse_dtype("uint8")


class InferCall(Call):
    """REST and gRPC add `decode` and `encode`. The usual request leaves these defaults alone."""

    is_repeatable = may_state_priority = True
    _wishes: Mapping[str, OutputParameters] = {}
    _destinations: Mapping[str, Region] = {}

    def _read_options(self, envelope: InferRequest) -> None:
        if parameters := envelope.parameters:
            if parameters.sequence_id:
                start, end = parameters.sequence_start, parameters.sequence_end
                self.sequence = sequence_options(parameters.sequence_id, start, end)
            self.timeout_seconds = parameters.timeout / 1e6 or None
            self.priority = parameters.priority
        if envelope.outputs:
            self.outputs = [output.name for output in envelope.outputs]
            self._wishes = {o.name: o.parameters for o in envelope.outputs if o.parameters}
            self._destinations = {
                name: region
                for name, wish in self._wishes.items()
                if (region := named_region(self._request, name, wish))
            }
            # By the next request a region may be gone, or not be that caller's.
            self.is_repeatable = not self._destinations

    def _decode_binary(self, tensor: Tensor, spec: TensorSpec, block: memoryview) -> Array:
        shape = self._shape(tensor, spec)
        dtype = declared_dtype(tensor, spec)
        array = decode_block(block, shape, dtype, spec.name)
        return array if dtype is spec.dtype else cast(array, spec.dtype, spec.name)

    def _shape(self, tensor: Tensor, spec: TensorSpec) -> tuple[int, ...]:
        if spec.kind != "tensor":
            message = f"input {spec.name!r} is a {spec.kind}, not a tensor; use /predict"
            raise InvalidRequest(message, tensor=spec.name, route="/predict")
        if (shape := declared_shape(tensor, spec, self._limits)) is None:
            raise InvalidRequest(f"input {spec.name!r}: binary data needs a 'shape'")
        return shape

    def _shared_block(self, name: str, parameters: Any, has_data: bool) -> memoryview | None:
        """An input's bytes, if its parameters say that they are in shared memory."""
        region = named_region(self._request, name, read_envelope(TensorParameters, parameters))
        if region is None:
            return None
        if has_data:
            message = f"input {name!r} is in shared memory, and cannot have data too"
            raise InvalidRequest(message, tensor=name)
        self._limits.check_tensor(name, [region.byte_size], _BYTE)
        return region.read()

    def _tensors(
        self, servable: Servable, results: Tensors
    ) -> Iterator[tuple[Tensor, Array | None]]:
        """Each output's description, and its data unless that went to shared memory."""
        specs = servable.signature.outputs
        for name, value in results.items():
            if not isinstance(value, np.ndarray):
                if value is None:
                    continue
                message = f"output {name!r} is not a tensor; use /predict"
                raise InvalidRequest(message, tensor=name, route="/predict")
            dtype = specs[name].dtype
            if name in self._wishes and (count := self._wishes[name].classification):
                value, dtype = classify(value, count, name, servable, self._limits), STRING
            tensor = {"name": name, "datatype": dtype.protocol_name, "shape": value.shape}
            if name in self._destinations:
                _deliver(value, name, self._destinations[name])
                value = None
            yield tensor, value


def _deliver(array: Array, name: str, region: Region) -> None:
    block = view_block(array)
    if len(block) > region.byte_size:
        raise InvalidRequest(
            f"output {name!r} takes {len(block)} bytes, and its 'shared_memory_byte_size' is "
            f"{region.byte_size}",
            tensor=name,
        )
    region.write(block)
