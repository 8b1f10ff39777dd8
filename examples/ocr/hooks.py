"""An image in, its lines of text out, each with a box: detect, crop, recognise. For level text."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from shapeserve.errors import InvalidRequest

LONGEST_EDGE, STRIDE = 1280, 32  # of what the detector sees
IS_TEXT, LEAST_SIDE, GROWTH = 0.3, 3, 1.6
HEIGHT, WIDTH_STEP, MAX_WIDTH = 48, 160, 3200  # of what the recogniser sees
LEAST_SCORE, MAX_LINES, LINES_AT_ONCE = 0.5, 500, 16

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # Pillow reads others by running programs
MAX_PIXELS = 64_000_000

# The recogniser's classes: "no character", those that it lists, and a space.
CHARACTERS = ["", *Path(__file__).with_name("characters.txt").read_text("utf-8").splitlines(), " "]


def handle(request):
    image = read_image(request.body)
    [heat] = request.models["ocr-detector"].run(page(image)).values()
    boxes = text_boxes(heat[0, 0] > IS_TEXT, image.size)
    if len(boxes) > MAX_LINES:
        raise InvalidRequest(f"the image has {len(boxes)} lines of text; send up to {MAX_LINES}")

    lines = []
    for at in range(0, len(boxes), LINES_AT_ONCE):  # a line's scores take megabytes
        some = boxes[at : at + LINES_AT_ONCE]
        results = request.models["ocr-recogniser"].run_many(strip(image.crop(b)) for b in some)
        for box, result in zip(some, results, strict=True):
            [scores] = result.values()
            text, score = spell(scores[0])
            if text and score >= LEAST_SCORE:
                lines.append({"text": text, "score": score, "box": box})
    return {"lines": lines}


def tensor(image, size):
    """Both models take blue, green and red, from -1 to 1."""
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32)
    return pixels.transpose(2, 0, 1)[None, ::-1] / 127.5 - 1


def page(image):
    factor = min(LONGEST_EDGE / max(image.size), 1)
    return tensor(image, [max(round(side * factor / STRIDE), 1) * STRIDE for side in image.size])


def strip(crop):
    """Padded to one of a few widths, since only tensors of one shape can share a batch."""
    width = min(math.ceil(HEIGHT * crop.width / crop.height), MAX_WIDTH)
    return np.pad(tensor(crop, (width, HEIGHT)), [(0, 0)] * 3 + [(0, -width % WIDTH_STEP)])


def text_boxes(mask, size):
    """Left, top, right and bottom in the image's pixels, from the top down."""
    scale, boxes = np.tile(np.divide(size, mask.shape[::-1]), 2), []
    for left, top, right, bottom in patches(mask):
        width, height = right - left, bottom - top
        if min(width, height) >= LEAST_SIDE:
            # The detector marks only the core of a line, shrunk by its area over its perimeter.
            margin = GROWTH * width * height / (2 * (width + height))
            box = scale * [left - margin, top - margin, right + margin, bottom + margin]
            boxes.append(box.round().clip(0, size * 2).astype(int).tolist())
    return [box for box in boxes if box[0] < box[2] and box[1] < box[3]]


def patches(mask):
    """The bounds of each connected patch, found by joining the runs that touch from row to row."""
    bounds, above = [], []  # a run is its start, its stop and its patch's place in `bounds`
    for y, row in enumerate(mask):
        runs = []
        for start, stop in np.flatnonzero(np.diff(row, prepend=0, append=0)).reshape(-1, 2):
            touched = {at for begin, end, at in above if begin <= stop and start <= end}
            parts = [(start, y, stop, y + 1), *(bounds[at] for at in touched)]
            bounds.append(None)
            for at in touched:
                bounds[at] = None
            first = min(touched, default=len(bounds) - 1)
            lefts, tops, rights, bottoms = zip(*parts, strict=True)
            bounds[first] = min(lefts), min(tops), max(rights), max(bottoms)
            runs.append([start, stop, first])
            if len(touched) > 1:
                for run in above + runs:
                    run[2] = first if run[2] in touched else run[2]
        above = runs
    return filter(None, bounds)


def spell(scores):
    """The best class of each column. A character repeats over its columns, and counts once."""
    best = scores.argmax(1)
    is_new = (best != 0) & (np.diff(best, prepend=0) != 0)
    text = "".join(CHARACTERS[at] for at in best[is_new]).strip()
    return text, scores.max(1)[is_new].mean() if text else 0


def read_image(body):
    try:
        image = Image.open(io.BytesIO(body), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:  # a small file can unpack to gigabytes
            raise InvalidRequest(f"the image has over {MAX_PIXELS} pixels")
        image = ImageOps.exif_transpose(image).convert("RGBA")  # phones store photos on their side
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        hint = f"send a whole {', '.join(FORMATS)} file of up to {MAX_PIXELS} pixels"
        raise InvalidRequest("the body cannot be read as an image", hint=hint) from error
    paper = Image.new("RGB", image.size, "white")  # what is transparent is often stored as black
    paper.paste(image, mask=image)
    return paper
