"""Size limits for requests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shapeserve.errors import InvalidRequest, TooLarge
from shapeserve.tensors.dtypes import DType


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_tensor_bytes: int
    max_json_depth: int
    max_json_lists: int

    def check_tensor(self, name: str, shape: Sequence[int], dtype: DType) -> None:
        """Call before allocating. Empty axes count as one, or an empty tensor could be any size."""
        size = (math.prod(shape) or math.prod(filter(None, shape))) * dtype.element_bytes
        if size > self.max_tensor_bytes:
            raise TooLarge(
                f"tensor {name!r} of shape {list(shape)} is over the limit of "
                f"{self.max_tensor_bytes} bytes (--max-tensor-bytes)",
                tensor=name,
                limit=self.max_tensor_bytes,
            )

    def check_depth(self, depth: int) -> None:
        if depth > self.max_json_depth:
            raise InvalidRequest(
                f"the JSON is nested over {self.max_json_depth} levels deep (--max-json-depth)",
                limit=self.max_json_depth,
            )

    def check_body(self, size: int, what: str = "the body") -> None:
        if size > self.max_body_bytes:
            raise TooLarge(
                f"{what} is over the limit of {self.max_body_bytes} bytes (--max-body-bytes)",
                limit=self.max_body_bytes,
            )
