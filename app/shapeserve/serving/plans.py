"""What should be served: the user's files and the stored changes, put together."""

from dataclasses import dataclass, field
from functools import lru_cache

from shapeserve.errors import InvalidSettings
from shapeserve.serving.folder import Found, UserFile
from shapeserve.serving.model_config import ModelConfig, read_config
from shapeserve.serving.state import Record, State
from shapeserve.serving.store import Store
from shapeserve.tensors.shapes import Shape


@dataclass(frozen=True)
class Recipe:
    """All that decides how one version loads. Equal recipes give the same model."""

    file: UserFile
    uploaded: bool
    config: ModelConfig | str  # or what is wrong with it
    resize: dict[str, Shape] | None


@dataclass(frozen=True)
class Plan:
    id: str
    found: Found
    stored: Record | None  # only if it still applies
    versions: dict[int, Recipe]  # oldest first
    notices: list[str] = field(default_factory=list)

    @property
    def newest(self) -> int:
        return next(reversed(self.versions))

    @property
    def unloaded(self) -> bool:
        return self.stored is not None and self.stored.unloaded


def make_plans(found: dict[str, Found], state: State, store: Store) -> dict[str, Plan]:
    plans = (
        make_plan(id, found.get(id, Found()), state.models.get(id), store)
        for id in sorted({*found, *state.models})
    )
    return {plan.id: plan for plan in plans if plan}


def make_plan(id: str, found: Found, stored: Record | None, store: Store) -> Plan | None:
    """None if there is nothing of that id to serve."""
    notices = [f"{name} is ignored: it has the same id" for name in found.shadowed]
    if stored is not None and stored.base != found.digest():
        notices.append(
            "the model's file changed, so the changes stored for the earlier file are set aside"
        )
        stored = None
    record = stored or Record()
    config = _config(found.config)
    files = {n: file for n, file in found.versions if n not in record.withdrawn}
    files |= {n: UserFile(store.file(name), None) for n, name in record.uploads.items()}
    versions = {}
    for number, file in sorted(files.items()):
        resize = record.resizes.get(number)
        if resize and not isinstance(config, str) and resize.config_inputs != config.inputs_text():
            notices.append(
                f"the shapes in the model's settings file changed, so the stored resize of "
                f"version {number} is set aside"
            )
            resize = None
        shapes = resize.input_shapes() if resize else None
        versions[number] = Recipe(file, number in record.uploads, config, shapes)
    return Plan(id, found, stored, versions, notices) if versions else None


@lru_cache(maxsize=4096)
def _config(file: UserFile | None) -> ModelConfig | str:
    try:
        return read_config(file.path) if file else ModelConfig()
    except InvalidSettings as error:
        return str(error)
