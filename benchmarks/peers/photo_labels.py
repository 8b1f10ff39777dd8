"""A JPEG to its five best labels with Pillow and ONNX Runtime, as timm's config.json says."""

import io
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


class Labeller:
    def __init__(self, model: Path, run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> None:
        config = json.loads(model.with_name("config.json").read_text())["pretrained_cfg"]
        self._run, self._side = run, config["input_size"][1]
        self._short = int(self._side / config["crop_pct"])
        mean, std = (np.float32(config[key])[:, None, None] for key in ("mean", "std"))
        self._factor, self._offset = 1 / (255 * std), mean / std

    def pixels(self, body: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(body))
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        size = [int(self._short * side / min(image.size)) for side in image.size]
        left, top = (round((side - self._side) / 2) for side in size)
        image = image.resize(size, Image.Resampling.BICUBIC)
        kept = np.asarray(image.crop((left, top, left + self._side, top + self._side)))
        pixels = kept.transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._factor
        pixels -= self._offset
        return pixels[None]

    def labels(self, body: bytes) -> list[dict]:
        [logits] = self._run({"pixel_values": self.pixels(body)})
        scores = np.exp(logits - logits.max())
        scores /= scores.sum()
        return [
            {"label": f"LABEL_{at}", "score": float(scores[at])} for at in np.argsort(-scores)[:5]
        ]
