"""LSTM, whose weights MindSpore passes as one flat vector."""

import math

from shapeserve.formats.mindir.call import Call, Operator
from shapeserve.formats.mindir.values import Tensor, Unsupported

_GATE_ORDER = [0, 3, 1, 2]  # MindSpore's input, forget, cell, output as ONNX's i, o, f, c
_MAX_LAYERS = 64


class _Weights:
    """Cuts the flat vector, in the graph, so that the parameters behind it stay updatable.

    It holds the input matrices of all layers, then the recurrent ones, then the biases.
    """

    def __init__(self, call: Call, directions: int, hidden: int) -> None:
        self._call, self._directions, self._hidden = call, directions, hidden
        weights = call.tensor("weights", call.x.dtype)
        self._flat = call.emit("Reshape", weights, [-1])
        self._offset, self._size = 0, math.prod(weights.dims)

    @property
    def left(self) -> int:
        return self._size - self._offset

    def take(self, *columns: int) -> Tensor:
        call, start = self._call, self._offset
        self._offset += self._directions * 4 * self._hidden * (columns[0] if columns else 1)
        part = call.emit("Slice", self._flat, [start], [self._offset])
        gates = call.emit("Reshape", part, [self._directions, 4, -1])
        ordered = call.emit("Gather", gates, _GATE_ORDER, axis=1)
        return call.emit("Reshape", ordered, [self._directions, 4 * self._hidden, *columns])

    def take_bias(self, is_split: bool) -> Tensor:
        """ONNX wants an input and a recurrent bias. Exports for a GPU have both, others a sum."""
        if is_split:
            return self._call.emit("Concat", self.take(), self.take(), axis=1)
        return self._call.emit("Pad", self.take(), [0, 0, 0, 4 * self._hidden])


def _initial_state(call: Call, name: str, layer: int, directions: int) -> Tensor | None:
    state = call.tensor(name, call.x.dtype)
    if state.fill == 0:  # the default, and one that does not fix the batch size
        return None
    return call.emit("Slice", state, [layer * directions], [(layer + 1) * directions], [0])


def _side_by_side(call: Call, y: Tensor, directions: int) -> Tensor:
    """From [time, direction, batch, hidden] to [time, batch, direction * hidden]."""
    if directions == 1:
        return call.emit("Squeeze", y, [1])
    return call.emit("Reshape", call.emit("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


def _lstm(call: Call) -> tuple[Tensor, ...]:
    if call.integer("proj_size", 0):
        raise Unsupported("with proj_size")
    hidden, layers = call.integer("hidden_size"), call.integer("num_layers")
    if not 0 < layers <= _MAX_LAYERS:
        raise Unsupported(f"with num_layers outside 1 to {_MAX_LAYERS}")
    directions = 2 if call.flag("bidirectional") else 1
    weights = _Weights(call, directions, hidden)
    widths = [call.integer("input_size")] + [directions * hidden] * (layers - 1)
    inputs = [weights.take(width) for width in widths]
    matrices = [(matrix, weights.take(hidden)) for matrix in inputs]
    is_split = layers == directions == 1 and weights.left == 8 * hidden
    x, states = call.x, []
    for layer, pair in enumerate(matrices):
        bias = weights.take_bias(is_split) if call.flag("has_bias") else None
        initial = [_initial_state(call, name, layer, directions) for name in ("h", "c")]
        direction = "bidirectional" if directions == 2 else "forward"
        y, *state = call.emit_several(
            "LSTM", 3, x, *pair, bias, None, *initial, hidden_size=hidden, direction=direction
        )
        x = _side_by_side(call, y, directions)
        states.append(state)
    if weights.left:
        raise Unsupported("with weights in an unknown layout")
    return x, *(call.emit("Concat", *each, axis=0) for each in zip(*states, strict=True))


OPERATORS = {"LSTM": Operator(_lstm, "x h c weights")}
