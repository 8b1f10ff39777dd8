"""Walk a MindIR graph in order, and convert each node."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx
from onnx.shape_inference import InferenceError

from shapeserve.errors import quote
from shapeserve.formats.mindir import reader, refusals
from shapeserve.formats.mindir.builder import GraphBuilder
from shapeserve.formats.mindir.call import Call
from shapeserve.formats.mindir.operators import OPERATORS
from shapeserve.formats.mindir.schema import Message
from shapeserve.formats.mindir.values import Tensor, Unsupported, Value, damaged

_REFERENCE = "REF::"
_MAX_RESULTS = 4096  # tuples can share their parts, so a short file can nest billions
# What the converters raise on arguments that MindSpore would never write.
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError, InferenceError)


class _Primitive(NamedTuple):
    operator: str
    attributes: dict[str, Message]


def mindir_to_onnx(data: bytes, read_companion: Callable[[str], bytes]) -> onnx.ModelProto:
    """`read_companion` gives the plaintext of a split model's data file, and is asked once each."""
    model = reader.parse(data)
    conversion = _Conversion(model)
    conversion.read_sources(reader.Weights(read_companion))
    conversion.convert_nodes()
    try:
        return conversion.finish()
    except _MALFORMED as error:
        raise damaged("its results are malformed") from error


class _Conversion:
    def __init__(self, model: Message) -> None:
        self._model = model
        self._primitives = {
            _REFERENCE + reader.text(primitive.name): _Primitive(
                reader.text(primitive.op_type), {a.name: a for a in primitive.attribute}
            )
            for primitive in model.primitives
        }
        operators = {primitive.operator for primitive in self._primitives.values()}
        refusals.refuse_other_kinds(model, operators)
        self._graph = GraphBuilder()
        self._values: dict[str, Value] = {}
        self._unsupported = operators - OPERATORS.keys()

    def read_sources(self, weights: reader.Weights) -> None:
        for given in self._model.graph.input:
            name = reader.short_name(given.name)
            if len(given.tensor) == 1:
                declared: Value = reader.tensor_type(given.tensor[0])
            else:
                declared = reader.declared_type(given.attr_info)
            self._values[given.name] = self._add_input(name, declared)
        for parameter in self._model.graph.parameter:
            name = reader.short_name(parameter.name)
            self._values[parameter.name] = self._graph.weight(name, weights.read(parameter))

    def _add_input(self, name: str, declared: Value) -> Value:
        if isinstance(declared, tuple):
            return tuple(self._add_input(f"{name}_{at}", item) for at, item in enumerate(declared))
        if isinstance(declared, Tensor) and declared.dtype:
            return self._graph.input(name, declared)
        return None

    def convert_nodes(self) -> None:
        for node in self._model.graph.node:
            self._graph.scope = reader.text(node.domain) or reader.short_name(node.name)
            try:
                [name] = node.output
                self._values[name] = self._convert(node)
            except _MALFORMED as error:
                if self._unsupported:  # the likelier cause, and the more useful answer
                    continue
                problem = f"node {quote(self._graph.scope)} is malformed ({str(error)[:120]})"
                raise damaged(problem) from error
        if self._unsupported:
            raise refusals.unsupported(self._unsupported)

    def _convert(self, node: Message) -> Value:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant":
            return reader.constant(attributes["value"], self._graph.constant)
        primitive = self._primitive(reader.text(node.op_type))
        declared = reader.declared_type(attributes["shape"]) if "shape" in attributes else None
        # Past an unsupported node its declared type stands in, so that the rest are checked too.
        if (operator := OPERATORS.get(primitive.operator)) is None:
            return declared
        inputs = [self._values[name] for name in node.input]
        parameters = operator.parameters.split()
        call = Call(self._graph, inputs, parameters, primitive.attributes, declared)
        try:
            result = _typed(operator.convert(call), declared)
        except Unsupported as use:
            self._unsupported.add(f"{primitive.operator} {use}")
            return declared
        if operator.keeps_fill and isinstance(result, Tensor):
            return replace(result, fill=call.x.fill)
        return result

    def _primitive(self, reference: str) -> _Primitive:
        if reference in self._primitives:
            return self._primitives[reference]
        if self._primitives or reference.startswith(_REFERENCE):
            raise damaged(f"the operator {quote(reference)} is not defined")
        raise refusals.too_old(self._model)

    def finish(self) -> onnx.ModelProto:
        waiting = [self._values[output.name] for output in reversed(self._model.graph.output)]
        call = Call(self._graph, (), (), {}, None)
        results: list[Tensor] = []
        for _ in range(_MAX_RESULTS):
            if not waiting:
                break
            value = waiting.pop()
            if isinstance(value, tuple):
                waiting += reversed(value[:_MAX_RESULTS])
            elif value is not None:
                results.append(call.to_tensor(value))
        if waiting or not results or not all(result.dtype for result in results):
            raise damaged("its results are untyped, missing or too many")
        return self._graph.finish(results)


def _typed(value: Value, declared: Value) -> Value:
    """Give new tensors the types that the file declares for them."""
    if isinstance(value, Tensor) and isinstance(declared, Tensor) and not value.dtype:
        shape = value.shape if declared.shape is None else declared.shape
        return replace(value, dtype=declared.dtype, shape=shape)
    if isinstance(value, tuple) and isinstance(declared, tuple):
        # A converter leaves out trailing results that only training reads.
        return (*map(_typed, value, declared), *value[len(declared) :])
    return value
