"""Read an image processor of transformers, as its Pillow backend runs it."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shapeserve.errors import InvalidSettings, explain, quote
from shapeserve.tasks.images.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    CropShare,
    Preprocessing,
    Resample,
    Resize,
    Side,
    Size,
)

_BILINEAR, _BICUBIC = 2, 3
_LEAST_UNCROPPED = 384  # ConvNeXt stretches a photo to this size, or a larger one
_USUAL: dict[str, Any] = {"size": 224, "resample": _BICUBIC, "image_mean": 0.5, "image_std": 0.5}
_USUAL |= {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_BY_EDGE = {"default_to_square": False}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_FLIPPED = {"do_flip_channel_order": True, "do_flip_channels": True}  # early files have the second
_MOBILENET = _BY_EDGE | _CROPPED | {"size": {"shortest_edge": 256}, "resample": _BILINEAR}
# The classes that are implemented, and how their defaults differ from the usual ones.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _BY_EDGE | _CROPPED | _OPENAI,
    "Blip": _OPENAI | {"size": 384},
    "ChineseCLIP": _BY_EDGE | _CROPPED | _OPENAI,
    "CLIP": _BY_EDGE | _CROPPED | _OPENAI,
    "ConvNext": _BY_EDGE | {"size": 384, "crop_pct": 0.875},
    "DeiT": _CROPPED | {"size": 256},
    "Levit": _BY_EDGE | _CROPPED | _IMAGENET,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _BY_EDGE | _CROPPED | _FLIPPED | {"crop_size": 256, "do_normalize": False},
    "PoolFormer": _BY_EDGE | _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | {"size": 512, "resample": _BILINEAR},
    "Siglip": _BY_EDGE | {"size": {"height": 224, "width": 224}},
    "ViT": {"resample": _BILINEAR},
}
# For a file that names no class. Other model types are spelt as their class is.
_MODEL_TYPES = {
    **{name.lower(): name for name in _DEFAULTS},
    **dict.fromkeys(("resnet", "regnet", "convnextv2", "cvt"), "ConvNext"),
    **dict.fromkeys(("swin", "swinv2", "dinat", "swiftformer", "vitmae", "vitmsn"), "ViT"),
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    "data2vecvision": "Beit",
    "mobilevitv2": "MobileViT",
    "pvtv2": "Pvt",
}
_CLASS = re.compile(r"(\w+?)(ImageProcessor(Fast|Pil)?|FeatureExtractor)")
_NOT_OF_PIXELS = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "image_seq_length"),
    *("device", "disable_grouping", "return_tensors", "input_data_format", "do_convert_rgb"),
    *("do_reduce_labels", "reduce_labels", "_valid_processor_keys", "_processor_class"),
}
_OF_SOME_CLASSES = {"crop_pct", "do_flip_channel_order"}
_SKIPPED = {"MobileViT": "do_normalize", "Segformer": "do_center_crop"}  # even if they are set
_OWN_TABLE = "describe the preprocessing in [inputs.NAME.image] of the model's settings file"

_Sizes = Side | tuple[Side, Side] | dict[str, Side | None] | None
_ByChannel = float | tuple[float, ...] | None


class _Processor(BaseModel):
    """A null turns a step off, as it does in transformers."""

    model_config = ConfigDict(extra="ignore")

    do_resize: bool | None
    size: _Sizes
    default_to_square: bool | None = True
    resample: Annotated[int, Field(ge=0, le=5)] | None
    crop_pct: CropShare | None = None
    do_center_crop: bool | None = None
    crop_size: _Sizes = None
    do_rescale: bool | None
    rescale_factor: float | None
    do_normalize: bool | None
    image_mean: _ByChannel
    image_std: _ByChannel
    do_flip_channel_order: bool | None = None
    data_format: Literal["channels_first"] | None = None

    def needed(self, key: str) -> Any:
        if (value := getattr(self, key)) is None:
            raise InvalidSettings(f"{key} is missing")
        return value


def read_processor(document: dict[str, Any], model_type: str) -> Preprocessing:
    kind = _kind(document, model_type)
    _refuse_others(document, kind)
    try:
        config = _Processor.model_validate(_USUAL | _DEFAULTS[kind] | document)
    except ValidationError as error:
        raise InvalidSettings(explain(error)) from None
    resize, size, crop = _resizing(config, kind) if config.do_resize else ("none", None, None)
    if config.do_center_crop:
        how, stated = _read_size(config, "crop_size", is_square=True)
        if how != "stretch":
            raise _not_implemented("a shortest_edge in crop_size")
        if crop not in (None, stated):
            raise _not_implemented("do_center_crop after crop_pct")
        crop = stated
    mean, std = 0.0, 1.0
    if config.do_normalize:
        mean, std = config.needed("image_mean"), config.needed("image_std")
    is_grey = isinstance(config.image_mean, tuple) and len(config.image_mean) == 1
    return Preprocessing(
        resize,
        size,
        get_args(Resample)[config.needed("resample") if config.do_resize else _BILINEAR],
        crop,
        "grey" if is_grey else "BGR" if config.do_flip_channel_order else "RGB",
        config.needed("rescale_factor") if config.do_rescale else 1,
        mean if isinstance(mean, tuple) else (mean,),
        std if isinstance(std, tuple) else (std,),
        crop_rounds_down=True,
    )


def _not_implemented(what: str) -> InvalidSettings:
    return InvalidSettings(f"{what} is not implemented", hint=f"{_OWN_TABLE}, or write hooks")


def _kind(document: dict[str, Any], model_type: str) -> str:
    name = document.get("image_processor_type") or document.get("feature_extractor_type")
    if name is None:
        if (kind := _MODEL_TYPES.get(re.sub("[-_]", "", model_type))) is None:
            raise InvalidSettings(
                "image_processor_type is missing", hint=f"add it, or {_OWN_TABLE}"
            )
        return kind
    if (found := _CLASS.fullmatch(str(name))) is None or found[1] not in _DEFAULTS:
        raise _not_implemented(f"the processor {quote(name)}")
    return found[1]


def _refuse_others(document: dict[str, Any], kind: str) -> None:
    known = _NOT_OF_PIXELS | _Processor.model_fields.keys() - _OF_SOME_CLASSES
    known = (known | _DEFAULTS[kind].keys()) - {_SKIPPED.get(kind)}
    for key, value in document.items():
        if key not in known and value is not None and value is not False:
            raise _not_implemented(f"the option {quote(key)} of {kind}ImageProcessor")


def _resizing(config: _Processor, kind: str) -> tuple[Resize, Size | None, Size | None]:
    """How to resize and to what, and any crop that is part of that step."""
    resize, (height, width) = _read_size(config, "size", is_square=bool(config.default_to_square))
    if kind == "ConvNext":
        if resize != "shortest_edge":
            raise InvalidSettings("size needs a shortest_edge")
        if height >= _LEAST_UNCROPPED:
            return "stretch", (height, width), None
        side = int(height / config.needed("crop_pct"))
        return resize, (side, side), (height, width)
    if kind == "PoolFormer" and config.crop_pct:
        size = int(height / config.crop_pct), int(width / config.crop_pct)
        return "shortest_edge" if height == width else "stretch", size, None
    if kind == "Levit" and resize == "shortest_edge":
        height = width = int(256 / 224 * height)
    return resize, (height, width), None


def _read_size(config: _Processor, key: str, *, is_square: bool) -> tuple[Resize, Size]:
    match given := config.needed(key):
        case int(side):
            return "stretch" if is_square else "shortest_edge", (side, side)
        case (height, width):
            return "stretch", (height, width)
    sides = {name: side for name, side in given.items() if side}
    if sides.keys() == {"height", "width"}:
        return "stretch", (sides["height"], sides["width"])
    if sides.keys() == {"shortest_edge"}:
        return "shortest_edge", (sides["shortest_edge"],) * 2
    raise _not_implemented(f"{key} {quote(sides)}")
