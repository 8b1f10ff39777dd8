"""Read the file that ONNX Runtime's profiler writes."""

import json
from pathlib import Path
from typing import NamedTuple

_SUFFIX = "_kernel_time"


class NodeTime(NamedTuple):
    node: str
    operator: str
    seconds: float


def read_trace(path: Path) -> list[NodeTime]:
    """One for each time that a node ran, in the order in which they ended."""
    return [
        NodeTime(event["name"].removesuffix(_SUFFIX), event["args"]["op_name"], event["dur"] / 1e6)
        for event in json.loads(path.read_bytes(), strict=False)
        if event.get("cat") == "Node" and event["name"].endswith(_SUFFIX)
    ]
