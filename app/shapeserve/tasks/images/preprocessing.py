"""How a photo becomes numbers: resize it, crop its centre, then scale and normalise each value."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from shapeserve.errors import InvalidSettings
from shapeserve.tensors.dtypes import Array

MAX_SIDE = 65_535  # as in JPEG
MAX_PIXELS = 120_000_000  # by default; above the 108 million of a phone's camera
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Size: TypeAlias = tuple[int, int]  # height and width
Side: TypeAlias = Annotated[int, Field(ge=1, le=MAX_SIDE)]
CropShare: TypeAlias = Annotated[float, Field(ge=0.01, le=100)]
Resize: TypeAlias = Literal["stretch", "shortest_edge", "longest_edge", "none"]
# In the order of Pillow's numbers for them.
Resample: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Channels: TypeAlias = Literal["RGB", "BGR", "grey"]


@dataclass(frozen=True)
class Preprocessing:
    """Raises `InvalidSettings` if its parts do not fit together."""

    resize: Resize
    size: Size | None  # unless `resize` is "none"
    resample: Resample
    crop: Size | None
    channels: Channels
    scale: float
    mean: tuple[float, ...]  # one for each of the tensor's channels, or one for all
    std: tuple[float, ...]
    fill: tuple[int, ...] = (0,)  # where the crop is larger than the photo
    crop_rounds_down: bool = False  # as transformers does; torchvision rounds to even

    def __post_init__(self) -> None:
        for name, values in ("mean", self.mean), ("std", self.std), ("fill", self.fill):
            if len(values) not in (1, self.depth):
                raise InvalidSettings(f"{name} has {len(values)} values for {self.channels} pixels")
        if not all(0 < side <= MAX_SIDE for side in (*(self.size or ()), *(self.crop or ()))):
            raise InvalidSettings(f"a photo is resized to sides of 1 to {MAX_SIDE} pixels")
        if not np.isfinite(self.levels()).all():
            raise InvalidSettings("scale, mean and std must give finite values, so std cannot be 0")

    def __str__(self) -> str:
        steps: list[str] = [self.channels]
        if self.size:
            how = {"stretch": "stretched to", "shortest_edge": "resized to cover"}
            size = f"{self.size[0]} x {self.size[1]}"
            steps.append(f"{how.get(self.resize, 'resized to fit')} {size} ({self.resample})")
        if self.crop:
            steps.append(f"cropped to {self.crop[0]} x {self.crop[1]}")
        return ", ".join(steps)

    @property
    def depth(self) -> int:
        return 1 if self.channels == "grey" else 3

    @property
    def fixed_size(self) -> Size | None:
        """Of every result, unless that follows the photo's shape."""
        return self.crop or (self.size if self.resize == "stretch" else None)

    def resized(self, height: int, width: int) -> Size:
        """Rounded as the libraries do it, since a pixel more shifts all the others."""
        if self.size is None or self.resize == "stretch":
            return self.size or (height, width)
        if self.resize == "shortest_edge" and self.size[0] == self.size[1]:
            short = self.size[0]
            long = int(short * max(height, width) / min(height, width))
            return (long, short) if width <= height else (short, long)
        ratios = height / self.size[0], width / self.size[1]
        ratio = min(ratios) if self.resize == "shortest_edge" else max(ratios)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)

    def crop_start(self, side: int, kept: int) -> int:
        """Negative where the photo is padded."""
        half = (side - kept) / 2
        if self.crop_rounds_down:
            return (side - kept) // 2
        return round(half) if half > 0 else int(half)

    def levels(self) -> Array:
        """For each channel, what each of its 256 values becomes. Rounded as the libraries do it."""
        with np.errstate(all="ignore"):
            mean, std = (np.array(each, np.float32)[:, None] for each in (self.mean, self.std))
            levels = ((np.arange(256) * self.scale).astype(np.float32) - mean) / std
        return np.broadcast_to(levels, (self.depth, 256))
