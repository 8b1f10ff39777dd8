"""A photo in, its likeliest ImageNet labels out: five, or `?top=N`."""

import io
import re

import numpy as np
from PIL import Image, ImageOps

from shapeserve.errors import InvalidRequest

# As the model's preprocessor_config.json has them.
SIZE, CROP = 224, 0.875
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow reads others by running programs
MAX_PIXELS = 64_000_000


def preprocess(request):
    top = request.query.get("top", "5")
    if not re.fullmatch("[1-9][0-9]{0,2}|1000", top):
        raise InvalidRequest("top must be a number from 1 to 1000")
    request.state["top"] = int(top)

    image = read_image(request.body)
    side = min(image.size) * CROP
    left, upper = (image.width - side) / 2, (image.height - side) / 2
    middle = (left, upper, left + side, upper + side)
    pixels = np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, middle), np.float32)
    return {"pixel_values": ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None]}


def postprocess(outputs, request):
    [logits], labels = outputs["logits"], request.labels["logits"]
    scores = np.exp(logits - logits.max())
    scores /= scores.sum()
    best = np.argsort(-scores)[: request.state["top"]]
    return {"labels": [{"label": labels[i], "score": scores[i]} for i in best]}


def read_image(body):
    try:
        image = Image.open(io.BytesIO(body), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:  # a small file can unpack to gigabytes
            raise InvalidRequest(f"the image has over {MAX_PIXELS} pixels")
        return ImageOps.exif_transpose(image).convert("RGB")  # phones store photos on their side
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        hint = f"send a whole {', '.join(FORMATS)} file of up to {MAX_PIXELS} pixels"
        raise InvalidRequest("the body cannot be read as an image", hint=hint) from error
