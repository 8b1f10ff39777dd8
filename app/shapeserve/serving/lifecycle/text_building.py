"""Give a model its text side, or the reason why it has none."""

from pathlib import Path

from shapeserve.errors import InvalidModel, InvalidSettings
from shapeserve.files import cannot_read
from shapeserve.runtime.batching.safety import Verdict
from shapeserve.runtime.program import Program
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.lifecycle.served_model import WatchedFiles
from shapeserve.tasks.files import CONFIG_FILE, TaskFiles
from shapeserve.tasks.images.description import may_take_photos
from shapeserve.tasks.text.description import IDS
from shapeserve.tasks.text.files import TOKENIZER_FILE
from shapeserve.tasks.text.model import TextModel


def build_text(
    program: Program,
    spec: LoadSpec,
    batching: Verdict,
    labels: dict[str, tuple[str, ...]],
    watched: WatchedFiles,
    save_in: Path | None,
) -> tuple[TextModel | None, str | None]:
    """It still serves tensors if it has none, unless its settings ask for text."""
    own, why = spec.settings, None
    if spec.text_files and IDS in program.signature.inputs:
        files = TaskFiles(spec.text_files, watched)
        try:
            return TextModel.build(program, files, own, batching, labels, save_in), None
        except (InvalidSettings, InvalidModel) as error:
            why = str(error)
        except PermissionError as error:
            why = cannot_read(error)
            for path in spec.text_files:  # or the prepared copy would need their content
                del watched[path]
    if own.asks_for_text and not (own.task == "classify" and may_take_photos(program.signature)):
        needs = f"it needs an input {IDS!r}, and {TOKENIZER_FILE} and {CONFIG_FILE} beside it"
        raise InvalidSettings(f"its settings are for text, but {why or needs}")
    return None, why
