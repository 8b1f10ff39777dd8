"""One photo, from its file's bytes to a model's tensor. Needs the images extra.

It is read as transformers' `load_image` reads it: turned upright, without its alpha channel, and
with no colour profile applied.
"""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from shapeserve.errors import InvalidRequest, ShapeserveError, TooLarge
from shapeserve.tasks.images.description import ImageDescription
from shapeserve.tasks.images.formats import format_of
from shapeserve.tasks.images.preprocessing import MAX_SIDE, Preprocessing
from shapeserve.tensors.dtypes import Array

MAX_SCANS = 100  # of a progressive JPEG, each a pass over all its pixels; usual files have ten
MAX_READS = 500_000  # Pillow walks a file's segments in Python; the largest PNG takes a third of it

# Not through `Image.open`, whose own limit on pixels is shared with hooks.
_READERS: dict[str | None, Callable[[IO[bytes]], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_START_OF_SCAN = b"\xff\xda\x00"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PIXEL_BYTES = 4  # in Pillow's memory
# How many copies of the pixels exist at once. Turning or converting makes a second.
_COPIES, _COPIES_OF_SCANS, _COPIES_OF_WEBP = 2, 3, 4
_TENSOR_COPIES = 5  # of the crop, as it goes through NumPy

# A caller's damaged EXIF data is no matter for the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class _File(io.BytesIO):
    reads_left = MAX_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError(f"it takes over {MAX_READS} reads")
        return super().read(size)


class Photo:
    """Making one reads only its header. Raises `InvalidRequest` or `TooLarge`, as `tensor` does."""

    def __init__(
        self, data: bytes, described: ImageDescription, max_pixels: int, name: str, **details: Any
    ) -> None:
        """An error calls it `name`, and has the `details`."""
        self._described, self._name, self._details = described, name, details
        self._format, self._file = format_of(data), _File(data)
        if self._format not in _READERS:
            what = f"is {self._format}" if self._format else "is no image" if data else "is empty"
            raise InvalidRequest(f"{name} {what}", hint="send JPEG, PNG or WebP", **details)
        with self._reading():
            self._image = _READERS[self._format](self._file)
        scans = data.count(_START_OF_SCAN) if self._format == "JPEG" else 0
        if scans > MAX_SCANS:
            raise self._too_large(f"has {scans} scans, over the limit of {MAX_SCANS}", MAX_SCANS)
        self._check_size(max_pixels)
        copies = _COPIES_OF_SCANS if self._image.info.get("progressive") else _COPIES
        self._copies = _COPIES_OF_WEBP if self._format == "WebP" else copies

    @property
    def working_bytes(self) -> int:
        """The most memory that `tensor` takes, with its result."""
        steps, (width, height) = self._described.preprocessing, self._image.size
        resized = self._largest_resized()
        halfway = max(height, width) * min(resized) if steps.size else 0
        kept = math.prod(steps.crop or resized)
        pixels = (
            self._copies * width * height + halfway + math.prod(resized) + _TENSOR_COPIES * kept
        )
        return (
            _PIXEL_BYTES * pixels + kept * steps.depth * self._described.input.dtype.numpy.itemsize
        )

    def abandon(self) -> None:
        """Makes a `tensor` on another thread fail soon."""
        self._file.reads_left = -MAX_READS

    def tensor(self) -> Array:
        """A batch of one. Call it once."""
        described, steps = self._described, self._described.preprocessing
        with self._reading():
            image = self._upright("L" if steps.channels == "grey" else "RGB")
        pixels = np.atleast_3d(np.asarray(_cropped(_resized(image, steps), steps)))
        if steps.channels == "BGR":
            pixels = pixels[:, :, ::-1]
        height, width, _ = pixels.shape
        tensor = np.empty(described.shape((height, width)), described.input.dtype.numpy)
        planes = np.moveaxis(tensor, described.layout.index("C"), 0)
        for channel, levels in enumerate(steps.levels().astype(tensor.dtype)):
            planes[channel] = levels.take(pixels[:, :, channel])
        return tensor

    def _upright(self, mode: str) -> Image.Image:
        image = self._image
        del self._image  # so that each step frees the one before
        image.load()
        turn = _turn(image)
        image.info.pop("transparency", None)
        if image.mode == "I;16":  # `convert` would clip it to white, not scale it
            image = image.point(lambda value: value / 256).convert("L")
        if mode == "L" and image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        if image.mode != mode:
            image = image.convert(mode)
        return image if turn is None else image.transpose(turn)

    def _largest_resized(self) -> tuple[int, int]:
        """Either way up, since a PNG may say which only after its pixels."""
        steps, (width, height) = self._described.preprocessing, self._image.size
        return max(steps.resized(height, width), steps.resized(width, height), key=math.prod)

    def _check_size(self, max_pixels: int) -> None:
        width, height = self._image.size
        size, limit = f"is {width} by {height} pixels", f"{max_pixels} (--max-image-pixels)"
        if width * height > max_pixels:
            raise self._too_large(f"{size}, over the limit of {limit}", max_pixels)
        if max(width, height) > MAX_SIDE:
            raise self._too_large(f"{size}, and a side may have {MAX_SIDE}", MAX_SIDE)
        if (resized := math.prod(self._largest_resized())) > max_pixels:
            problem = f"{size}, and would have {resized} once resized, over the limit of {limit}"
            raise self._too_large(problem, max_pixels)

    def _too_large(self, problem: str, limit: int) -> TooLarge:
        return TooLarge(f"{self._name} {problem}", limit=limit, **self._details)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ShapeserveError, MemoryError):
            raise
        except Image.DecompressionBombError:
            limit = 2 * int(Image.MAX_IMAGE_PIXELS or 0)
            raise self._too_large(f"has over {limit} pixels", limit) from None
        except Exception as error:  # Pillow's readers raise many kinds
            raise InvalidRequest(
                f"{self._name} is a {self._format} file that is damaged or cut short: "
                f"{str(error)[:200]}",
                **self._details,
            ) from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the tags back, which fails for some cameras'."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # a viewer too shows such a photo as it is stored
        return None


def _resized(image: Image.Image, steps: Preprocessing) -> Image.Image:
    height, width = steps.resized(image.height, image.width)
    if (width, height) == image.size:
        return image
    return image.resize((width, height), Image.Resampling[steps.resample.upper()])


def _cropped(image: Image.Image, steps: Preprocessing) -> Image.Image:
    if steps.crop is None:
        return image
    height, width = steps.crop
    fill = steps.fill * (steps.depth // len(steps.fill))
    kept = Image.new(image.mode, (width, height), fill[::-1] if steps.channels == "BGR" else fill)
    left, top = steps.crop_start(image.width, width), steps.crop_start(image.height, height)
    kept.paste(image, (-left, -top))
    return kept
