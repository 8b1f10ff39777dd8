"""A photo in, the objects in it out, each with a box in the photo's pixels. Takes `?threshold=`."""

import io
import re

import numpy as np
from PIL import Image, ImageOps

from shapeserve.errors import InvalidRequest

# As the model's preprocessor_config.json has them.
SHORTEST_EDGE, LONGEST_EDGE = 800, 1333
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow reads others by running programs
MAX_PIXELS = 64_000_000


def preprocess(request):
    threshold = request.query.get("threshold", "0.9")
    if not re.fullmatch(r"0|0?\.[0-9]+", threshold):
        raise InvalidRequest("threshold must be a number from 0 to below 1")
    image = read_image(request.body)
    request.state.update(threshold=float(threshold), size=image.size)

    factor = min(SHORTEST_EDGE / min(image.size), LONGEST_EDGE / max(image.size))
    size = [max(round(side * factor), 1) for side in image.size]
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
    return {"pixel_values": ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None]}


def postprocess(outputs, request):
    [logits], [boxes], labels = outputs["logits"], outputs["pred_boxes"], request.labels["logits"]
    scores = np.exp(logits - logits.max(1, keepdims=True))
    scores = (scores / scores.sum(1, keepdims=True))[:, :-1]  # the last class is "no object"
    centres, sides = boxes[:, :2], boxes[:, 2:]  # as shares of the photo's width and height
    corners = np.hstack([centres - sides / 2, centres + sides / 2]) * (request.state["size"] * 2)
    objects = [
        {"label": labels[row.argmax()], "score": row.max(), "box": box.round(1)}
        for row, box in zip(scores, corners, strict=True)
        if row.max() > request.state["threshold"]
    ]
    return {"objects": sorted(objects, key=lambda each: -each["score"])}


def read_image(body):
    try:
        image = Image.open(io.BytesIO(body), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:  # a small file can unpack to gigabytes
            raise InvalidRequest(f"the image has over {MAX_PIXELS} pixels")
        return ImageOps.exif_transpose(image).convert("RGB")  # phones store photos on their side
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        hint = f"send a whole {', '.join(FORMATS)} file of up to {MAX_PIXELS} pixels"
        raise InvalidRequest("the body cannot be read as an image", hint=hint) from error
