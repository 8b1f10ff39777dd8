"""Work out how a model takes photos, from its files, its graph and `ID.toml`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapeserve.errors import InvalidSettings, ShapeMismatch, ShapeserveError, listing, quote
from shapeserve.runtime.program import Program
from shapeserve.tasks.classes import Activation, ClassifierConfig
from shapeserve.tasks.files import CONFIG_FILE, TaskFiles
from shapeserve.tasks.images.classifier import Classifier, find_classifier
from shapeserve.tasks.images.files import PREPROCESSOR_FILE, PROCESSOR_FILE
from shapeserve.tasks.images.options import ImageOptions, Layout
from shapeserve.tasks.images.preprocessing import Preprocessing, Size
from shapeserve.tasks.images.timm_config import TimmConfig
from shapeserve.tasks.images.transformers_config import read_processor
from shapeserve.tensors.signature import Signature, TensorSpec
from shapeserve.tensors.spec import InputSpec

_LAYOUTS: tuple[Layout, ...] = ("NCHW", "NHWC")


@dataclass(frozen=True)
class ImageDescription:
    input: TensorSpec
    layout: Layout
    preprocessing: Preprocessing
    classifier: Classifier | None = None
    why_no_labels: str | None = None

    def shape(self, size: Size) -> tuple[int, ...]:
        """Of one photo's tensor."""
        sizes = {"N": 1, "C": self.preprocessing.depth, "H": size[0], "W": size[1]}
        return tuple(sizes[axis] for axis in self.layout)


def may_take_photos(signature: Signature) -> bool:
    return any(spec.kind == "tensor" and spec.shape.rank == 4 for spec in signature.main_inputs)


def describe(
    program: Program,
    files: TaskFiles,
    tables: Mapping[str, ImageOptions],
    labels: Mapping[str, tuple[str, ...]],
    activation: Activation | None,
) -> ImageDescription | None:
    """None if nothing speaks of photos. `tables` are by input, and `labels` by output."""
    timm = None
    if CONFIG_FILE in files.names and TimmConfig.is_one(files.parse(CONFIG_FILE, object)):
        timm = files.parse(CONFIG_FILE, TimmConfig)
    processor = None if tables else _processor(files)
    if not (tables or processor or timm):
        return None
    config = files.parse_optional(CONFIG_FILE, ClassifierConfig)
    spec = _only_input(program.signature, tables)
    if tables:
        try:
            preprocessing, layout = tables[spec.name].preprocessing(spec)
        except InvalidSettings as error:
            raise InvalidSettings(f"[inputs.{spec.name}.image]: {error}") from None
        ways = [ImageDescription(spec, layout, preprocessing)]
    else:
        preprocessing = _from_files(processor, timm, config.model_type)
        ways = [ImageDescription(spec, layout, preprocessing) for layout in _LAYOUTS]
    described = _first_that_fits(ways)
    _check_dtype(described)
    outputs, tracer = _outputs(program, described), program.origin.tracer
    try:
        classifier = find_classifier(outputs, tracer, config, timm, labels, activation)
    except InvalidSettings as error:
        return replace(described, why_no_labels=str(error))
    return replace(described, classifier=classifier)


def _processor(files: TaskFiles) -> tuple[str, dict[str, Any]] | None:
    """The file that transformers would read, and its keys."""
    if PROCESSOR_FILE in files.names:
        match files.parse(PROCESSOR_FILE, dict[str, Any]):
            case {"image_processor": dict(document)}:
                return PROCESSOR_FILE, document
    if PREPROCESSOR_FILE in files.names:
        return PREPROCESSOR_FILE, files.parse(PREPROCESSOR_FILE, dict[str, Any])
    return None


def _from_files(
    processor: tuple[str, dict[str, Any]] | None, timm: TimmConfig | None, model_type: str
) -> Preprocessing:
    name, document = processor or (CONFIG_FILE, {})
    is_wrapped = document.get("image_processor_type") == "TimmWrapperImageProcessor"
    try:
        if timm and (is_wrapped or processor is None):
            return timm.preprocessing()
        return read_processor(document, model_type)
    except InvalidSettings as error:
        raise InvalidSettings(f"{quote(name)}: {error}") from None


def _only_input(signature: Signature, tables: Mapping[str, ImageOptions]) -> TensorSpec:
    needed = [spec.name for spec in signature.main_inputs if not spec.optional]
    names = [*dict.fromkeys([*(signature.input(name).name for name in tables), *needed])]
    if len(names) != 1:
        raise InvalidSettings(
            f"a photo fills one input, and it needs {listing(names)}", hint="write hooks for it"
        )
    spec = signature.inputs[names[0]]
    if spec.kind != "tensor" or spec.shape.rank != 4:
        raise InvalidSettings(f"input {spec.name!r} has not the four axes of a batch of photos")
    if not signature.dim(spec.name, 0).admits(1):
        raise InvalidSettings(
            f"input {spec.name!r} cannot take one photo at a time", hint="resize its axis 0 to -1"
        )
    return spec


def _first_that_fits(ways: list[ImageDescription]) -> ImageDescription:
    size = ways[0].preprocessing.fixed_size
    for way in ways:
        is_fixed = max(way.input.shape[way.layout.index(axis)] for axis in "HW") > 0
        if way.input.shape.is_compatible_with(way.shape(size or (-1, -1))) and (
            size or not is_fixed
        ):
            return way
    made = [*ways[0].shape(size or (-1, -1))]
    raise InvalidSettings(
        f"a photo becomes {made}{'' if size else ', as high and wide as its own shape makes it'}, "
        f"but input {ways[0].input.name!r} takes {ways[0].input.shape}"
    )


def _check_dtype(described: ImageDescription) -> None:
    dtype, levels = described.input.dtype, described.preprocessing.levels()
    with np.errstate(all="ignore"):
        if dtype.kind == "float" and np.isfinite(levels.astype(dtype.numpy)).all():
            return
        if dtype.kind == "int" and np.array_equal(levels.astype(dtype.numpy), levels):
            return
    raise InvalidSettings(
        f"input {described.input.name!r} is {dtype}, which cannot hold the values from "
        f"{levels.min():g} to {levels.max():g} that scale, mean and std give"
    )


def _outputs(program: Program, described: ImageDescription) -> list[TensorSpec]:
    """For one photo. An export may call its sizes free, although its graph takes only one."""
    if (size := described.preprocessing.fixed_size) is None:
        return list(program.signature.outputs.values())
    shape = list(described.shape(size))
    try:
        return program.infer_shapes([InputSpec(shape, name=described.input.name)], {})
    except ShapeMismatch as error:
        raise InvalidSettings(
            f"a photo becomes {shape}, which the graph refuses: {error}"
        ) from None
    except ShapeserveError:  # not every graph can be traced
        return list(program.signature.outputs.values())
