"""Pools over fixed windows, and adaptive pools, whose windows follow the input's size."""

import math
from functools import partial
from typing import Any

from onnx import TensorProto

from shapeserve.formats.mindir.call import Call, Operator
from shapeserve.formats.mindir.operators.windows import PAD_MODES, Window, explicit_pads, spatial
from shapeserve.formats.mindir.values import Tensor, Unsupported

_INT64 = TensorProto.INT64


def _pool(operator: str, count: int, call: Call) -> Tensor:
    call.require_channels_first()
    if call.integer("divisor_override", 0):
        raise Unsupported("with divisor_override")
    window = Window(
        spatial(call, "kernel_size", count), spatial(call, "strides", count), [1] * count
    )
    mode, attributes = call.choice("pad_mode", PAD_MODES), window.attributes
    if mode == "same":
        if (padding := window.same_padding()) is None:
            return _pool_padded_by_hand(operator, window, call)
        return call.emit(operator, call.x, **attributes, **padding)
    pads = explicit_pads(call, count, "pad_list") if mode == "pad" else [0] * 2 * count
    if any(pads) and call.flag("count_include_pad"):
        attributes |= {"count_include_pad": 1, "ceil_mode": call.flag("ceil_mode")}
        return call.emit(operator, call.x, pads=pads, **attributes)
    return call.emit(operator, call.x, **attributes, **_rounded(call, window, pads))


def _rounded(call: Call, window: Window, pads: list[int]) -> dict[str, Any]:
    """Rounds up by padding the ends where it can: ONNX's shape inference miscounts `ceil_mode`."""
    if not call.flag("ceil_mode"):
        return {"pads": pads}
    count = len(window.kernel)
    ends = [
        min(end + stride, span) - 1
        for end, stride, span in zip(pads[count:], window.strides, window.spans, strict=True)
    ]
    if all(end < kernel for end, kernel in zip(ends, window.kernel, strict=True)):
        return {"pads": pads[:count] + ends}
    return {"pads": pads, "ceil_mode": 1}


def _pool_padded_by_hand(operator: str, window: Window, call: Call) -> Tensor:
    def pool(x: Tensor, padding: float) -> Tensor:
        padded = window.pad_same(call, x, call.scalar(padding))
        return call.emit(operator, padded, **window.attributes)

    if operator == "MaxPool":
        return pool(call.x, -math.inf)
    # Padding is not counted in the mean, so divide by the share of each window that is real.
    plane = call.emit("Concat", [1, 1], call.emit("Shape", call.x, start=2), axis=0)
    return call.emit("Div", pool(call.x, 0), pool(call.emit("Expand", call.scalar(1), plane), 0))


def _max_pool_with_indices(count: int, kernel: str, call: Call) -> tuple[Tensor]:
    call.require_channels_first()
    window = Window(*(spatial(call, name, count) for name in (kernel, "strides", "dilation")))
    padding = _rounded(call, window, 2 * spatial(call, "pads", count, least=0))
    return (call.emit("MaxPool", call.x, **window.attributes, **padding),)


def _counting_to(call: Call, limit: Tensor) -> Tensor:
    return call.emit("Range", call.scalar(0, _INT64), limit, call.scalar(1, _INT64))


def _adaptive_windows(call: Call, axis: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The axis's length, then where each window starts and ends. Static sizes fold at load."""
    size = call.emit("Squeeze", call.emit("Shape", call.x, start=axis, end=axis + 1 or None), [0])
    scaled = call.emit("Mul", _counting_to(call, call.scalar(count, _INT64)), size)
    rounded_up = call.emit("Add", scaled, call.emit("Add", size, [count - 1]))
    return size, call.emit("Div", scaled, [count]), call.emit("Div", rounded_up, [count])


def _average_along(call: Call, x: Tensor, axis: int, count: int) -> Tensor:
    """A product with the matrix that says how much of each element goes to each window."""
    size, starts, ends = _adaptive_windows(call, axis, count)
    at = call.emit("Unsqueeze", _counting_to(call, size), [1])
    inside = call.emit("And", call.emit("LessOrEqual", starts, at), call.emit("Less", at, ends))
    counted = call.emit("Cast", inside, to=call.result.dtype)
    shares = call.emit("Div", counted, call.emit("ReduceSum", counted, [0]))
    if axis == -1:
        return call.emit("MatMul", x, shares)
    return call.emit("MatMul", call.emit("Transpose", shares, perm=[1, 0]), x)


def _max_along(call: Call, x: Tensor, axis: int, count: int) -> Tensor:
    """Gathers the windows side by side; a short one repeats its last element."""
    _, starts, ends = _adaptive_windows(call, axis, count)
    longest = call.emit("ReduceMax", call.emit("Sub", ends, starts), keepdims=0)
    at = call.emit("Add", call.emit("Unsqueeze", _counting_to(call, longest), [1]), starts)
    at = call.emit("Min", at, call.emit("Sub", ends, [1]))
    return call.emit("ReduceMax", call.emit("Gather", x, at, axis=axis), [axis - 1], keepdims=0)


def _adaptive(reduction: str, call: Call) -> Tensor:
    x, counts = call.x, spatial(call, "output_size", 2, least=-1)
    if counts == [1, 1]:
        return call.emit(reduction, x, [-2, -1])
    along = _average_along if reduction == "ReduceMean" else _max_along
    for axis in (-1, -2):
        if counts[axis] != -1:  # which keeps the axis as it is
            x = along(call, x, axis, counts[axis])
    return x


_POOL = "x kernel_size strides pad_mode format"

OPERATORS = {
    "MaxPool": Operator(partial(_pool, "MaxPool", 2), _POOL),
    "AvgPool": Operator(partial(_pool, "AveragePool", 2), _POOL),
    "MaxPool3D": Operator(partial(_pool, "MaxPool", 3)),
    "AvgPool3D": Operator(partial(_pool, "AveragePool", 3)),
    "MaxPool3DWithArgmax": Operator(partial(_max_pool_with_indices, 3, "ksize")),
    "AdaptiveAvgPool2D": Operator(partial(_adaptive, "ReduceMean"), "x output_size"),
    "AdaptiveMaxPool2D": Operator(lambda call: (_adaptive("ReduceMax", call),), "x output_size"),
}
