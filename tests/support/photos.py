"""Made-up photos, small models that take them, and the calls that send them."""

import io
import json

import numpy as np
from PIL import Image

from tests.support.graphs import floats, graph, identity
from tests.support.server import output

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
LABELS = ["cat", "dog", "fox", "hen", "owl", "ram", "yak"]
VIT = {"image_processor_type": "ViTImageProcessor", "size": 16}
CLASSIFIER = {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate(LABELS))}
ANY_SIZE = identity(shape="[N, C, H, W]")


def noise(width=50, height=37, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def tensor(image, scale=1 / 255, mean=0, std=1):
    values = (np.atleast_3d(image) * scale - np.array(mean)) / np.array(std)
    return values.transpose(2, 0, 1)[None]


def scorer(rows="N", last="Identity", classes=7):
    """Scores for photos of 16 by 16 pixels."""
    text = f"""(float[{rows}, 3, 16, 16] x) => (float[{rows}, {classes}] y) {{
        flat = Flatten(x)  scores = MatMul(flat, w)  y = {last}(scores)
    }}"""
    return graph(text, w=floats(768, classes) / 10)


def add_model(folder, id, model, toml=None, **files):
    """Each of the `files` is NAME.json, given as its bytes or as what it holds."""
    (own := folder / id).mkdir(parents=True)
    for name, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (own / f"{name}.json").write_bytes(data)
    if toml is not None:
        (own / f"{id}.toml").write_text(toml)
    (own / "model.onnx").write_bytes(model)
    return own


def send(server, path, *photos, **options):
    """One photo as the body, or several as a form."""
    if len(photos) == 1:
        return server.post(f"/models/{path}", content=photos[0], **options)
    files = [("file", (f"{at}.png", photo)) for at, photo in enumerate(photos)]
    return server.post(f"/models/{path}", files=files, **options)


def pixels(server, id, *photos):
    return output(send(server, f"{id}/predict", *photos))
