"""Real image models as ONNX, each with its own library's answers. Exported once, and then kept."""

import json
import shutil
from importlib.resources import files

import PIL
from PIL import ExifTags, Image

from tests.support.environments import add_ons, environment, run
from tests.support.graphs import ROOT
from tests.support.text_exports import PACKAGES

EXPORTS, PHOTOS = ROOT / ".tools/image-models", ROOT / ".tools/photos"
SAMPLES = files("sklearn.datasets.images")
ADD_ONS = ["timm==1.0.32", "torchvision==0.28.0", f"pillow=={PIL.__version__}"]


def export(*names):
    if missing := [name for name in names if not (EXPORTS / name / "answers.txt").exists()]:
        _save_photos()
        python, more = environment("transformers", PACKAGES), add_ons("timm", ADD_ONS)
        program = ROOT / "tests/real/programs/export_image_models.py"
        run("env", f"PYTHONPATH={more}", python, program, PHOTOS, EXPORTS, *missing, seconds=1800)


def answers(name):
    return json.loads((EXPORTS / name / "answers.txt").read_text())


def photos():
    return sorted(PHOTOS.iterdir())


def _save_photos():
    """scikit-learn's two, in several kinds of file, with sides that round in different ways."""
    PHOTOS.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(SAMPLES / "china.jpg", PHOTOS / "0-palace.jpg")
    with Image.open(SAMPLES / "china.jpg") as palace, Image.open(SAMPLES / "flower.jpg") as flower:
        (on_its_side := Image.Exif())[ExifTags.Base.Orientation] = 6
        flower.resize((1203, 821)).save(PHOTOS / "1-turned.jpg", exif=on_its_side)
        palace.resize((37, 30)).save(PHOTOS / "2-small.webp")
        clear = flower.crop((100, 0, 433, 427))
        clear.putalpha(Image.linear_gradient("L").resize(clear.size))
        clear.save(PHOTOS / "3-alpha.png")
        palace.convert("L").resize((501, 333)).save(PHOTOS / "4-grey.jpg", progressive=True)
        flower.convert("CMYK").resize((640, 426)).save(PHOTOS / "5-cmyk.jpg")
        palace.resize((300, 300)).quantize(64).save(PHOTOS / "6-palette.png")
