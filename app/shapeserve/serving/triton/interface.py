"""A configuration's interface, for a graph that may be an export with the reshapes built in."""

from dataclasses import dataclass, replace

import onnx

from shapeserve.graph.interface import Interface, Reshape
from shapeserve.graph.signature import written_shape

_KEY = "shapeserve.reshaped.{}"  # in the model's metadata, which an export keeps


@dataclass(frozen=True)
class TritonInterface(Interface):
    def apply(self, model: onnx.ModelProto) -> None:
        pending = tuple(reshape for reshape in self.reshapes if not _is_built_in(model, reshape))
        Interface.apply(replace(self, reshapes=pending), model)
        for reshape in pending:
            if not _is_marked(model, reshape.name):
                model.metadata_props.add(key=_KEY.format(reshape.name), value="true")


def _is_marked(model: onnx.ModelProto, name: str) -> bool:
    return any(entry.key == _KEY.format(name) for entry in model.metadata_props)


def _is_built_in(model: onnx.ModelProto, reshape: Reshape) -> bool:
    return _is_marked(model, reshape.name) and any(
        value.name == reshape.name and written_shape(value.type).is_compatible_with(reshape.outer)
        for value in (*model.graph.input, *model.graph.output)
    )
