"""The `Servable` that runs a model's tokenised texts, and gives a row of results for each."""

from collections.abc import Mapping, Sequence

from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.hooks import Hooks
from shapeserve.serving.metrics.meter import Meter
from shapeserve.serving.scheduling.scheduler import Scheduler
from shapeserve.serving.scheduling.text_batcher import RESULTS, TEXTS
from shapeserve.tasks.text.model import TextModel
from shapeserve.tensors.dtypes import parse_dtype
from shapeserve.tensors.shapes import Shape
from shapeserve.tensors.signature import Signature, TensorSpec


class ServedText:
    hooks: Hooks | None = None
    is_stateful = False

    def __init__(
        self,
        id: str,
        version: str,
        settings: ModelSettings,
        model: TextModel,
        scheduler: Scheduler,
        meter: Meter,
    ) -> None:
        self.id, self.version, self.settings = id, version, settings
        self.description, self.tokenizer = model.program.description, model.tokenizer
        self.signature = Signature(
            [TensorSpec(TEXTS, parse_dtype("int32"), Shape([3, -1]), "sequence")],
            [TensorSpec(RESULTS, parse_dtype("float32"), Shape([-1, self.description.width]))],
        )
        self.labels: Mapping[str, Sequence[str] | Sequence[int]] = {
            RESULTS: self.description.labels
        }
        self.check_room, self.submit = scheduler.check_room, scheduler.submit
        self.count_tokens = meter.count_tokens
