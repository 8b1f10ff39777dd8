"""What should be served: the user's files and the stored changes, put together."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from shapeserve.errors import InvalidSettings
from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.source import FileSource
from shapeserve.serving.folder import Found, UserFile
from shapeserve.serving.model_settings import ModelSettings, read_settings
from shapeserve.serving.state import Record, State, StoredResize
from shapeserve.serving.store import Store
from shapeserve.serving.triton.config import TritonConfig
from shapeserve.serving.triton.repository import read_repository
from shapeserve.tensors.shapes import Shape

# For a model that is refused before any file is opened, and need not have one.
_NO_FILE = UserFile(Path("/dev/null/model.onnx"), None)


@dataclass(frozen=True)
class Recipe:
    """All that decides how one version loads. Equal recipes give the same model."""

    file: UserFile
    uploaded: bool
    config: ModelSettings | str  # or what is wrong with it
    resize: dict[str, Shape] | None
    triton: TritonConfig | None = None
    label_files: dict[str, Path] = field(default_factory=dict)  # Triton's, by output

    def open(self, keys: tuple[bytes, ...]) -> ModelFile:
        source = FileSource(self.file.path, alone=self.uploaded, beside=dict(self.file.beside))
        interface = self.triton.interface if self.triton else None
        return ModelFile(source, keys, entry=self.file.entry, interface=interface)

    def resize_to_store(self, shapes: dict[str, Shape]) -> StoredResize:
        config_inputs = self.config if isinstance(self.config, str) else self.config.inputs_text()
        triton_inputs = self.triton.inputs_text() if self.triton else ""
        return StoredResize.of(shapes, config_inputs, triton_inputs)

    def admits(self, resize: StoredResize) -> bool:
        """Whether the shapes that are configured are still those that `resize` was made under."""
        if isinstance(self.config, str):
            return True  # nobody can tell
        now = self.resize_to_store({})
        if resize.triton_inputs is None:  # the file's own inputs were resized
            same_inputs = not (self.triton and self.triton.interface.reshapes)
        else:
            same_inputs = resize.triton_inputs == now.triton_inputs
        return same_inputs and resize.config_inputs == now.config_inputs


@dataclass(frozen=True)
class Plan:
    id: str
    found: Found
    stored: Record | None  # only if it still applies
    versions: dict[int, Recipe]  # oldest first
    notices: list[str] = field(default_factory=list)
    reserve: tuple[int, ...] = ()  # versions that Triton's version policy would fall back on

    @property
    def newest(self) -> int:
        return next(reversed(self.versions))

    def newest_without(self, version: int) -> int | None:
        """The version that serves once this one is deleted."""
        return max({*self.versions, *self.reserve} - {version}, default=None)

    @property
    def unloaded(self) -> bool:
        return self.stored is not None and self.stored.unloaded


def make_plans(
    found: dict[str, Found], state: State, store: Store, device: str = "cpu"
) -> dict[str, Plan]:
    plans = (
        make_plan(id, found.get(id, Found()), state.models.get(id), store, device)
        for id in sorted({*found, *state.models})
    )
    return {plan.id: plan for plan in plans if plan}


def make_plan(
    id: str, found: Found, stored: Record | None, store: Store, device: str = "cpu"
) -> Plan | None:
    """None if there is nothing of that id to serve. `device` is the server's."""
    notices = [f"{name} is ignored: it has the same id" for name in found.shadowed]
    if stored is not None and is_outdated(stored, found):
        notices.append(
            "the model's file changed, so the changes stored for the earlier file are set aside"
        )
        stored = None
    record = stored or Record()
    repository = read_repository(id, found, record, store)
    config, triton = repository.problem or _config(found.config), repository.config
    notices += repository.notices
    if triton and not isinstance(config, str):
        config = config.with_defaults(triton.settings)
        if "KIND_GPU" in triton.kinds and (config.device or device) == "cpu":
            notices.append(f"{triton.origin}: KIND_GPU runs on --device, which is the CPU")
    uploads = {n: UserFile(store.file(name), None) for n, name in record.uploads.items()}
    files = repository.versions | uploads
    if repository.problem and not files:
        files = {1: _NO_FILE}
    versions = {}
    for number, file in sorted(files.items()):
        uploaded = number in uploads or bool(file.beside)
        recipe = Recipe(file, uploaded, config, None, triton, repository.label_files)
        resize = record.resizes.get(number)
        if resize and not recipe.admits(resize):
            notices.append(
                f"the shapes in the model's settings file changed, so the stored resize of "
                f"version {number} is set aside"
            )
            resize = None
        versions[number] = replace(recipe, resize=resize.input_shapes() if resize else None)
    return Plan(id, found, stored, versions, notices, repository.reserve) if versions else None


def is_outdated(stored: Record, found: Found) -> bool:
    """Whether a file of the user's has changed under these stored changes."""
    overrides_other = stored.imported is not None and stored.imported.base != found.triton_digest()
    return overrides_other or stored.base != found.digest()


@lru_cache(maxsize=4096)
def _config(file: UserFile | None) -> ModelSettings | str:
    try:
        return read_settings(file.path) if file else ModelSettings()
    except InvalidSettings as error:
        return str(error)
