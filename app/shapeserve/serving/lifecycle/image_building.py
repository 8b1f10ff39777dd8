"""Find out how a model takes photos, or why it takes none."""

from shapeserve.errors import InvalidSettings, UnknownTensor, install_hint
from shapeserve.files import cannot_read
from shapeserve.runtime.program import Program
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.served_model import WatchedFiles
from shapeserve.tasks.files import TaskFiles
from shapeserve.tasks.images.description import ImageDescription, describe, may_take_photos
from shapeserve.tasks.images.formats import can_decode

_NEEDS_EXTRA = f"photos need the images extra; {install_hint('images')}"


def build_image(
    program: Program, spec: LoadSpec, labels: dict[str, tuple[str, ...]], watched: WatchedFiles
) -> tuple[ImageDescription | None, str | None]:
    """It still serves tensors if it takes none, unless its settings ask for photos."""
    own, image, why = spec.settings, None, None
    tables = {name: table.image for name, table in own.inputs.items() if table.image}
    may_fit = may_take_photos(program.signature)
    asks_for_labels = own.activation or (own.task == "classify" and may_fit)
    if tables or (spec.image_files and may_fit):
        files = TaskFiles(spec.image_files, watched)
        try:
            image = describe(program, files, tables, labels, own.activation)
        except (InvalidSettings, UnknownTensor) as error:
            why = str(error)
        except PermissionError as error:
            why = cannot_read(error)
            for path in spec.image_files:  # or the prepared copy would need their content
                del watched[path]
    if image is None and (tables or asks_for_labels):
        needs = "nothing describes its preprocessing; add a table [inputs.NAME.image]"
        raise InvalidSettings(f"its settings are for photos, but {why or needs}")
    if image is None:
        return None, why
    if image.why_no_labels and asks_for_labels:
        raise InvalidSettings(f"its settings are for classifying, but {image.why_no_labels}")
    return (image, None) if can_decode() else (None, _NEEDS_EXTRA)
