"""Resolve tuples, ordering, branches and scalar arithmetic while converting.

With dynamic dims, MindSpore's own layers leave tests of ranks and shapes in the graph. Ranks are
known here. A test of a shape that guards a `raise` becomes a node that fails the run.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from onnx import TensorProto

from shapeserve.errors import quote
from shapeserve.formats.mindir import refusals
from shapeserve.formats.mindir.call import Call, Operator, each
from shapeserve.formats.mindir.operators import elementwise
from shapeserve.formats.mindir.values import Function, SizeTest, Tensor, Unsupported, Value
from shapeserve.graph.traverse import FLOATS

_MAX_ITEMS = 4096  # a tuple that is joined to itself doubles with each node
_UNKNOWN_RANK = -2
_MAX_FOLDED = 1 << 31  # Python's integers would grow without bound


def _item(call: Call) -> Value:
    items = call.inputs[0]
    if isinstance(items, Tensor):  # a tuple of numbers whose length is dynamic
        return call.emit("Gather", items, call.tensor("index", TensorProto.INT64))
    if not isinstance(items, tuple):
        raise TypeError("it reads from what is not a tuple")
    if (index := call.integer("index")) >= len(items):
        raise Unsupported("of a side result, such as a pool's indices or a norm's statistics")
    return items[index]


def _tuple(call: Call, position: int = 0) -> tuple[Value, ...]:
    items = call.inputs[position]
    if not isinstance(items, tuple) or len(items) > _MAX_ITEMS:
        raise Unsupported("of a tuple whose length is dynamic or huge")
    return items


def _part(call: Call) -> Value:
    return _tuple(call)[call.integer("start") : call.integer("stop") : call.integer("step")]


def _partial(call: Call) -> Function:
    function, *bound = call.inputs
    if not isinstance(function, Function):
        raise refusals.control_flow()
    return Function(function.graph, function.raises, tuple(bound))


def _switch(call: Call) -> Value:
    condition, *sides = call.inputs
    if isinstance(condition, bool):
        return sides[0] if condition else sides[1]
    working = [side for side in sides if not (isinstance(side, Function) and side.raises)]
    if not isinstance(condition, SizeTest) or len(working) != 1:
        raise refusals.control_flow()
    is_wrong = condition.holds if working[0] is sides[1] else call.emit("Not", condition.holds)
    where = quote(call.graph.scope)
    call.graph.require(is_wrong, f"the network raises an error for these shapes, at {where}")
    return working[0]


def _are_plain(*values: Value) -> bool:
    return all(isinstance(v, int | float) and abs(v) < _MAX_FOLDED for v in values)


def _contains(call: Call) -> Value:
    item, items = call.inputs
    if item == _UNKNOWN_RANK:  # layers test a shape for this marker, which no real shape has
        return False
    if isinstance(items, tuple):
        return _join(call, "Or", [_equal(call, item, other) for other in items])
    differ = call.emit("Not", call.emit("Equal", _number(call, item), _number(call, items)))
    return SizeTest(call.emit("Not", _all(call, differ)))


def _number(call: Call, value: Value, dtype: int = TensorProto.INT64) -> Tensor:
    if isinstance(value, SizeTest):
        return call.emit("Cast", value.holds, to=dtype)
    if not isinstance(value, Tensor | int | float):
        raise Unsupported("of a value that is not a number")
    return call.to_tensor(value, dtype)


def _all(call: Call, flags: Tensor) -> Tensor:
    product = call.emit("ReduceProd", call.emit("Cast", flags, to=TensorProto.INT64), keepdims=0)
    return call.emit("Cast", product, to=TensorProto.BOOL)


def _compare(kind: str, call: Call, a: Value, b: Value) -> SizeTest:
    is_float = any(isinstance(v, float) or getattr(v, "dtype", 0) in FLOATS for v in (a, b))
    dtype = TensorProto.DOUBLE if is_float else TensorProto.INT64
    return SizeTest(call.emit(kind, _number(call, a, dtype), _number(call, b, dtype)))


def _equal(call: Call, a: Value, b: Value) -> bool | SizeTest:
    """Of numbers, or of shapes. A shape whose length is dynamic is a vector."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) != len(b):
            return False
        if any(isinstance(item, tuple) for item in (*a, *b)):  # which can nest billions
            raise Unsupported("of nested tuples")
        return _join(call, "And", [_equal(call, *pair) for pair in zip(a, b, strict=True)])
    if not any(isinstance(value, Tensor | SizeTest) for value in (a, b)):
        return a == b
    if any(value is None or isinstance(value, str) for value in (a, b)):
        return False
    if not any(isinstance(v, tuple) or (isinstance(v, Tensor) and v.shape) for v in (a, b)):
        return _compare("Equal", call, a, b)
    # Joined in both orders, they are of one length even if they differ in theirs.
    left, right = call.vector(a), call.vector(b)
    joined = (
        call.emit("Concat", call.emit("Shape", first), first, second, axis=0)
        for first, second in ((left, right), (right, left))
    )
    return SizeTest(_all(call, call.emit("Equal", *joined)))


def _truth(call: Call, value: Value) -> bool | SizeTest:
    if isinstance(value, Tensor):
        return SizeTest(call.emit("Cast", value, to=TensorProto.BOOL))
    return value if isinstance(value, SizeTest) else bool(value)


def _not(call: Call) -> Value:
    truth = _truth(call, call.inputs[0])
    return not truth if isinstance(truth, bool) else SizeTest(call.emit("Not", truth.holds))


def _join(call: Call, kind: str, values: Sequence[Value]) -> bool | SizeTest:
    """An And or an Or."""
    truths, decisive = [_truth(call, value) for value in values], kind == "Or"
    if decisive in truths:
        return decisive
    tests = [truth.holds for truth in truths if isinstance(truth, SizeTest)]
    return SizeTest(reduce(partial(call.emit, kind), tests)) if tests else not decisive


def _folding(fold: Callable[..., Any], otherwise: Operator) -> Operator:
    def convert(call: Call) -> Value:
        return fold(*call.inputs) if _are_plain(*call.inputs) else otherwise.convert(call)

    return Operator(convert, otherwise.parameters)


def _comparing(kind: str) -> Operator:
    return Operator(lambda call: _compare(kind, call, *call.inputs))


# The function that folds constants, and the equivalent operator on tensors.
_ORDERS: dict[str, tuple[Callable[..., Any], str]] = {
    "ScalarGe": (operator.ge, "GreaterOrEqual"),
    "ScalarGt": (operator.gt, "Greater"),
    "ScalarLe": (operator.le, "LessOrEqual"),
    "ScalarLt": (operator.lt, "Less"),
}
_ARITHMETIC: dict[str, tuple[Callable[..., Any], str]] = {
    "ScalarAdd": (operator.add, "Add"),
    "ScalarDiv": (operator.truediv, "Div"),
    "ScalarFloorDiv": (operator.floordiv, "FloorDiv"),
    "ScalarMod": (operator.mod, "FloorMod"),
    "ScalarMul": (operator.mul, "Mul"),
    "ScalarSub": (operator.sub, "Sub"),
    "ScalarUsub": (operator.neg, "Neg"),
}


OPERATORS = {
    "sequence_len": Operator(lambda call: len(_tuple(call))),
    "SequenceAdd": Operator(lambda call: _tuple(call, 0) + _tuple(call, 1)),
    "SequenceSlice": Operator(_part, "items start stop step"),
    **each("ListToTuple TupleToList", Operator(_tuple)),
    **each("Depend Load", Operator(lambda call: call.inputs[0])),
    **each("Print UpdateState", Operator(lambda call: None)),
    **each("MakeTuple RealMakeTuple make_list", Operator(lambda call: tuple(call.inputs))),
    **each("RealTupleGetItem TupleGetItem list_getitem", Operator(_item, "items index")),
    "Partial": Operator(_partial),
    "Switch": Operator(_switch),
    "InSequence": Operator(_contains),
    **each("ScalarEq is_ list_equal tuple_equal", Operator(lambda c: _equal(c, *c.inputs))),
    "BoolAnd": Operator(lambda call: _join(call, "And", call.inputs)),
    "BoolOr": Operator(lambda call: _join(call, "Or", call.inputs)),
    "BoolNot": Operator(_not),
    "ScalarBool": Operator(lambda call: _truth(call, *call.inputs)),
    **{name: _folding(fold, _comparing(kind)) for name, (fold, kind) in _ORDERS.items()},
    **{
        name: _folding(fold, elementwise.OPERATORS[on_tensors])
        for name, (fold, on_tensors) in _ARITHMETIC.items()
    },
}
