"""The geometry of a sliding window, which convolutions and pools share."""

from typing import Any, NamedTuple

from shapeserve.formats.mindir.call import Call
from shapeserve.formats.mindir.values import Tensor

PAD_MODES = ("pad", "same", "valid")
_MAX_EXTENT = 1 << 24


class Window(NamedTuple):
    kernel: list[int]
    strides: list[int]
    dilations: list[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations}

    def same_padding(self) -> dict[str, Any] | None:
        """Attributes that pad `same` at any size; None if that takes `pad_same`.

        The engine's own SAME_UPPER refuses dilation, and crops when a stride outruns the window.
        """
        sides = list(zip(self.spans, self.strides, strict=True))
        if all(1 in side for side in sides):
            before = [(span - 1) // 2 for span in self.spans]
            return {"pads": before + [span // 2 for span in self.spans]}
        if self.spans == self.kernel and all(span >= stride for span, stride in sides):
            return {"auto_pad": "SAME_UPPER"}
        return None

    def pad_same(self, call: Call, x: Tensor, value: Tensor | None = None) -> Tensor:
        """Pads by amounts that the graph works out from the size of the call's input."""
        size = call.emit("Shape", call.x, start=2)
        last = call.emit("Mod", call.emit("Sub", size, [1]), self.strides)
        total = call.emit("Max", call.emit("Sub", [span - 1 for span in self.spans], last), [0])
        before = call.emit("Div", total, [2])
        pads = call.emit("Concat", [0, 0], before, [0, 0], call.emit("Sub", total, before), axis=0)
        return call.emit("Pad", x, pads, value)


def spatial(call: Call, name: str, count: int, least: int = 1) -> list[int]:
    """One number for each spatial axis, from one for all or from a list that ends with them."""
    numbers = call.integers(name, least)
    numbers = numbers * count if len(numbers) == 1 else numbers[-count:]
    if len(numbers) != count or not all(least <= number < _MAX_EXTENT for number in numbers):
        raise ValueError(f"{name} is out of range")
    return numbers


def explicit_pads(call: Call, count: int, name: str = "pad") -> list[int]:
    """MindSpore pairs the two ends of each axis; ONNX lists all the starts first."""
    pairs = spatial(call, name, 2 * count, least=0)
    return pairs[::2] + pairs[1::2]
