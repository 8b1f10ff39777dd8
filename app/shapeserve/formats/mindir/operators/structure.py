"""Tuples and ordering, which are resolved while converting and leave no ONNX node."""

from onnx import TensorProto

from shapeserve.formats.mindir.call import Call, Operator
from shapeserve.formats.mindir.values import Tensor, Unsupported, Value


def _item(call: Call) -> Value:
    items = call.inputs[0]
    if isinstance(items, Tensor):  # a tuple of numbers whose length is dynamic
        return call.emit("Gather", items, call.tensor("index", TensorProto.INT64))
    if not isinstance(items, tuple):
        raise TypeError("it reads from what is not a tuple")
    if (index := call.integer("index")) >= len(items):
        raise Unsupported("of a side result, such as a pool's indices or a norm's statistics")
    return items[index]


OPERATORS = {
    **dict.fromkeys(("Depend", "Load"), Operator(lambda call: call.inputs[0])),
    **dict.fromkeys(("Print", "UpdateState"), Operator(lambda call: None)),
    **dict.fromkeys(("MakeTuple", "make_list"), Operator(lambda call: tuple(call.inputs))),
    **dict.fromkeys(
        ("RealTupleGetItem", "TupleGetItem", "list_getitem"), Operator(_item, "items index")
    ),
}
