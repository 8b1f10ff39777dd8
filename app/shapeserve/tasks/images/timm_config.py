"""Read timm's config.json, as its transforms for evaluation do."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from shapeserve.tasks.classes import in_order
from shapeserve.tasks.images.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    CropShare,
    Preprocessing,
    Resample,
    Resize,
    Side,
)

_RESIZES: dict[str, Resize] = {
    "center": "shortest_edge",
    "squash": "stretch",
    "border": "longest_edge",
}
_EARLY_KEYS = {"architecture", "input_size", "crop_pct", "mean", "std"}


class _Pretrained(BaseModel):
    input_size: tuple[Literal[1, 3], Side, Side] | None = None
    fixed_input_size: bool | None = None
    interpolation: Resample | None = None
    crop_pct: CropShare | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    mean: tuple[Annotated[float, Field(ge=-255, le=255)], ...] | None = None
    std: tuple[float, ...] | None = None
    num_classes: int | None = None
    label_names: list[str] | dict[int, str] | None = None
    labels: list[str] | dict[int, str] | None = None  # their earlier name


class _Arguments(BaseModel):
    in_chans: Literal[1, 3] | None = None
    img_size: Side | tuple[Side, Side] | None = None
    dynamic_img_size: bool | None = None
    strict_img_size: bool | None = None


class TimmConfig(_Pretrained):
    """Early files have no `pretrained_cfg`, and its keys at the top."""

    pretrained_cfg: _Pretrained | None = None
    model_args: _Arguments | None = None

    @staticmethod
    def is_one(document: Any) -> bool:
        keys = document.keys() if isinstance(document, dict) else set()
        return "pretrained_cfg" in keys or keys >= _EARLY_KEYS

    @property
    def classes(self) -> int | None:
        return (
            (self.pretrained_cfg or self).num_classes
            if self.num_classes is None
            else self.num_classes
        )

    def class_names(self) -> tuple[str, ...]:
        names = self.label_names or (self.pretrained_cfg or self).label_names or self.labels or []
        return in_order(names, "label_names") if isinstance(names, dict) else tuple(names)

    def preprocessing(self) -> Preprocessing:
        config, (depth, height, width) = self.pretrained_cfg or self, self._input_size()
        share, mode = config.crop_pct or 0.875, config.crop_mode or "center"
        mean = config.mean or IMAGENET_MEAN
        return Preprocessing(
            _RESIZES[mode],
            (math.floor(height / share), math.floor(width / share)),
            config.interpolation or "bicubic",
            (height, width),
            "grey" if depth == 1 else "RGB",
            1 / 255,
            mean,
            config.std or IMAGENET_STD,
            tuple(round(255 * value) for value in mean) if mode == "border" else (0,),
        )

    def _input_size(self) -> tuple[int, int, int]:
        config, given = self.pretrained_cfg or self, self.model_args or _Arguments()
        depth, height, width = config.input_size or (3, 224, 224)
        takes_any = given.dynamic_img_size or given.strict_img_size is False
        if (size := given.img_size) and config.fixed_input_size and not takes_any:
            height, width = (size, size) if isinstance(size, int) else size
        return given.in_chans or depth, height, width
