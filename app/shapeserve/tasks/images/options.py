"""The table `[inputs.NAME.image]` of `ID.toml`, which stands in for a library's files."""

from typing import Annotated, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from shapeserve.errors import InvalidSettings
from shapeserve.tasks.images.preprocessing import (
    Channels,
    Preprocessing,
    Resample,
    Resize,
    Side,
    Size,
)
from shapeserve.tensors.signature import TensorSpec

Layout: TypeAlias = Literal["NCHW", "NHWC"]
T = TypeVar("T")

_CHANNELS: dict[str, Channels] = {"rgb": "RGB", "bgr": "BGR", "3": "RGB"}
_CHANNELS |= {"grey": "grey", "gray": "grey", "l": "grey", "1": "grey"}


def _both_sides(size: object) -> object:
    return size if isinstance(size, list) else [size, size]


def _listed(values: object) -> object:
    return values if isinstance(values, list) else [values]


def _fraction(scale: object) -> object:
    if not isinstance(scale, str):
        return scale
    try:
        above, _, below = scale.partition("/")
        return float(above) / float(below or 1)
    except (ValueError, ArithmeticError):
        raise ValueError('expected a number, or a fraction such as "1/255"') from None


Sides: TypeAlias = Annotated[
    list[Side], BeforeValidator(_both_sides), Field(min_length=2, max_length=2)
]
ByChannel: TypeAlias = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1)]


class ImageOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    size: Sides | None = None
    resize: Resize | None = None
    resample: Resample = "bilinear"
    crop: Sides | None = None
    fill: ByChannel[Annotated[int, Field(ge=0, le=255)]] = [0]
    scale: Annotated[float, BeforeValidator(_fraction), Field(gt=0)] | None = None
    mean: ByChannel[float] | None = None
    std: ByChannel[float] | None = None
    channels: (
        Annotated[Channels, BeforeValidator(lambda name: _CHANNELS.get(str(name).lower(), name))]
        | None
    ) = None
    layout: Layout | None = None

    def preprocessing(self, spec: TensorSpec) -> tuple[Preprocessing, Layout]:
        """A key may be left out only where the input or the other keys leave no doubt."""
        layout = self.layout or self._layout(spec)
        sizes = dict(zip(layout, spec.shape, strict=True))
        own = (sizes["H"], sizes["W"]) if min(sizes["H"], sizes["W"]) > 0 else None
        size, crop = _size(self.size), _size(self.crop)
        if self.resize is None and crop:
            raise InvalidSettings(
                "with a `crop`, nothing says how to resize",
                hint='set `resize` to "shortest_edge", "longest_edge", "stretch" or "none"',
            )
        resize = self.resize or "stretch"
        if resize == "none" and size:
            raise InvalidSettings('there is a `size`, but `resize` is "none"')
        if resize != "none" and not (size := size or crop or own):
            raise InvalidSettings(
                "nothing says what size the model takes", hint='set `size`, or `resize` to "none"'
            )
        preprocessing = Preprocessing(
            resize,
            size,
            self.resample,
            crop or (own if resize.endswith("edge") else None),
            self.channels or ("grey" if sizes["C"] == 1 else "RGB"),
            self._scale(spec),
            tuple(self.mean or [0]),
            tuple(self.std or [1]),
            tuple(self.fill),
        )
        return preprocessing, layout

    def _layout(self, spec: TensorSpec) -> Layout:
        first, last = spec.shape[1] in (1, 3), spec.shape[3] in (1, 3)
        if first == last:
            raise InvalidSettings(
                f"its shape {spec.shape} does not show which axis has the 1 or 3 channels",
                hint='set `layout` to "NCHW" or "NHWC"',
            )
        return "NCHW" if first else "NHWC"

    def _scale(self, spec: TensorSpec) -> float:
        if self.scale is not None or spec.dtype.kind != "float":
            return self.scale or 1
        if self.mean and self.std and max(*self.mean, *self.std) < 1:
            return 1 / 255
        raise InvalidSettings(
            "nothing says whether the model takes values up to 1 or up to 255",
            hint='set `scale` to "1/255" or to 1',
        )


def _size(sides: list[int] | None) -> Size | None:
    return (sides[0], sides[1]) if sides else None
