"""Export image models to ONNX, each beside its own library's answers. Needs transformers and timm.

python export_image_models.py PHOTOS FOLDER [NAME ...]
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

# torchvision's compiled operators do not load beside every build of torch, and none is used here.
register_fake, torch.library.register_fake = torch.library.register_fake, lambda name: lambda f: f
import torchvision  # noqa: E402, F401

torch.library.register_fake = register_fake

import timm  # noqa: E402
import transformers  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from transformers.image_utils import load_image  # noqa: E402

PHOTOS = [load_image(str(path)) for path in sorted(Path(sys.argv[1]).iterdir())]
PROCESSORS = (
    *("Beit", "Bit", "Blip", "ChineseCLIP", "CLIP", "ConvNext", "DeiT", "Levit", "MobileNetV1"),
    *("MobileNetV2", "MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
)
OBLONG = {"height": 41, "width": 56}
OPTIONS = [
    {},
    {"size": 45},
    {"size": {"shortest_edge": 45}, "do_center_crop": True, "crop_size": 38, "resample": 1},
    {"size": {"shortest_edge": 33}, "do_center_crop": True, "crop_size": OBLONG, "resample": 0},
    {"size": OBLONG, "do_center_crop": False, "do_rescale": False, "image_mean": 100},
    {"do_resize": False, "do_center_crop": True, "crop_size": [40, 51], "do_normalize": False},
    {"size": 45, "rescale_factor": 0.01, "resample": None, "do_center_crop": None},
]
TIMM_OPTIONS = [
    {"input_size": size, "crop_mode": mode, "crop_pct": share, "interpolation": interpolation}
    for size in ([3, 40, 40], [3, 41, 56])
    for mode in ("center", "squash", "border")
    for share, interpolation in ((0.875, "bilinear"), (1.0, "lanczos"), (1.15, "bicubic"))
] + [{"num_classes": 2}, {"input_size": [1, 28, 28], "mean": [0.4], "std": [0.3]}]


def export(model, folder, name, axes, example):
    torch.onnx.export(
        model.eval(),
        (example,),
        folder / "model.onnx",
        input_names=[name],
        output_names=["logits"],
        dynamic_axes={name: dict(enumerate(axes)), "logits": {0: axes[0]}},
        opset_version=17,
        dynamo=False,
    )


def from_transformers(repository, folder, **changes):
    """With every axis free, as Optimum exports it, and with the publisher's own files."""
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(repository, name), folder / name)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    model = transformers.AutoModelForImageClassification.from_pretrained(repository, **changes)
    pipeline = transformers.pipeline("image-classification", model, image_processor=processor)
    example = processor(PHOTOS[0], return_tensors="pt").pixel_values
    axes = ("batch_size", "num_channels", "height", "width")
    export(pipeline.model, folder, "pixel_values", axes, example)
    return pipeline(PHOTOS, top_k=5)


def from_timm(name, folder, **changes):
    model = timm.create_model(name, pretrained=name.startswith("hf-hub:"), **changes).eval()
    if name.startswith("hf-hub:"):
        shutil.copyfile(hf_hub_download(name[7:], "config.json"), folder / "config.json")
    else:
        timm.models._hub.save_config_for_hf(model, folder / "config.json")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(photo) for photo in PHOTOS])
    export(model, folder, "input", ["batch"], pixels[:2])
    return [
        [{"label": f"LABEL_{at}", "score": float(row[at])} for at in row.topk(5).indices]
        for row in model(pixels).softmax(1)
    ]


def processors(folder):
    """Each config, and in `N.npz` the pixels that its library makes of the photos."""
    cases = []

    def add(files, pixels):
        np.savez(folder / f"{len(cases)}.npz", *pixels)
        cases.append(files)

    for kind in PROCESSORS:
        for options in OPTIONS:
            config = {"image_processor_type": f"{kind}ImageProcessor", **options}
            try:
                processor = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(config)
                pixels = [processor(photo).pixel_values[0] for photo in PHOTOS[:4]]
            except (ValueError, AttributeError):  # it refuses these options
                pixels = []
            add({"preprocessor_config.json": config}, pixels)
            if not options:  # as each backend saves it
                usual = getattr(transformers, f"{kind}ImageProcessor")()
                for saved in (processor, usual):
                    add({"preprocessor_config.json": json.loads(saved.to_json_string())}, pixels)
    for options in TIMM_OPTIONS:
        data = timm.data.resolve_data_config(pretrained_cfg=options)
        transform, mode = timm.data.create_transform(**data), {1: "L", 3: "RGB"}
        pixels = [transform(photo.convert(mode[data["input_size"][0]])) for photo in PHOTOS]
        add({"config.json": {"architecture": "resnet18", "pretrained_cfg": options}}, pixels)
    return cases


MODELS = {
    "resnet": partial(from_transformers, "microsoft/resnet-50"),
    "vit": partial(
        from_transformers, "google/vit-base-patch16-224", num_hidden_layers=2
    ),  # for speed
    "timm-resnet": partial(from_timm, "hf-hub:timm/resnet18.a1_in1k"),
    "timm-vit": partial(from_timm, "vit_tiny_patch16_224", depth=3),  # with random weights
    "processors": processors,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name in sys.argv[3:] or MODELS:
        folder = Path(sys.argv[2], name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "answers.txt").write_text(json.dumps(MODELS[name](folder)))
