"""Work out what should be served, from a source's files and the stored changes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from shapeserve.errors import InvalidSettings
from shapeserve.files import cannot_read
from shapeserve.serving.config.model_settings import ModelSettings, read_settings
from shapeserve.serving.lifecycle.load_spec import LoadSpec
from shapeserve.serving.pipelines.recognising import is_pipeline
from shapeserve.serving.sources.external_data import data_digest
from shapeserve.serving.sources.filesystem import own_folders
from shapeserve.serving.sources.source import ModelFiles, UserFile
from shapeserve.serving.sources.triton.repository import Repository
from shapeserve.serving.state.schema import FOLDER, Record, State, Traffic
from shapeserve.serving.state.store import Store
from shapeserve.tasks.images.files import find_image_files
from shapeserve.tasks.text.files import find_text_files

# For a model that is refused before any file is opened, and need not have one.
_NO_FILE = UserFile(Path("/dev/null/model.onnx"), None)
_NO_SETTINGS = ModelSettings()
# Whoever can write to a bucket must not run code here, or make this server fetch a URL.
_LOCAL_ONLY = ("hooks", "custom_op_libraries", "source")


@dataclass(frozen=True)
class Plan:
    """What one id should serve."""

    id: str
    found: ModelFiles
    versions: dict[int, LoadSpec]  # oldest first
    unloaded: bool = False
    notices: list[str] = field(default_factory=list)
    reserve: tuple[int, ...] = ()  # hidden versions that a version policy would fall back on
    error: str | None = None  # what is wrong with its settings; then no version loads
    unreadable: str | None = None  # why its files cannot be read, so that the last plan stands
    is_downloading: bool = False  # then it has no file to load yet
    record: Record = field(default_factory=Record)

    @cached_property
    def is_pipeline(self) -> bool:
        return self.versions[self.default].is_pipeline

    @property
    def kept_versions(self) -> set[int] | None:
        """Those whose prepared copies are worth keeping. None if nobody can tell just now."""
        return None if self.error or self.is_downloading else {*self.versions, *self.reserve}

    @cached_property
    def default(self) -> int:
        """The version for the requests that name none, unless there is a split."""
        return max(self.versions.keys() - self.record.staged or self.versions)

    @property
    def staged(self) -> list[int]:
        return [n for n in self.versions if n in self.record.staged and n != self.default]

    @cached_property
    def traffic(self) -> Traffic:
        """A version policy may have hidden one of its versions since."""
        stored = self.record.traffic
        return stored if stored.versions <= self.versions.keys() else Traffic()

    @cached_property
    def on_trial(self) -> set[int]:
        """The other versions that stay in memory. While there are any, the default does too."""
        wanted = {*self.staged, *self.traffic.versions} - {self.default}
        return set() if self.unloaded or self.error or self.is_downloading else wanted

    def may_shadow(self, version: int, split: Mapping[int, float]) -> bool:
        """Whether it exists, and answers none of the requests that name no version."""
        return version in self.versions and not (
            split.get(version) if split else version == self.default
        )

    def etag(self) -> str:
        """The same on every server of these files and this state. Blocks, and may raise OSError."""
        changes = self.record.model_dump_json(exclude={"owner", "base"})
        digest = hashlib.sha256(f"{self.found.digest()}{changes}".encode()).hexdigest()
        return f'"{digest[:24]}"'

    @property
    def target(self) -> tuple[int, LoadSpec, str | None] | None:
        """Differs between two plans if the second calls for a load, or an unload."""
        return None if self.unloaded else (self.default, self.versions[self.default], self.error)

    def has_removed(self, version: int, spec: LoadSpec) -> bool:
        """Whether a version that served was taken away, and not just replaced by a bad one."""
        return not self.error and version > self.default and not os.path.exists(spec.file.path)

    def default_without(self, version: int) -> int | None:
        """The version that serves once this one is deleted."""
        return max({*self.versions, *self.reserve} - {version, *self.staged}, default=None)


@dataclass(frozen=True)
class Records:
    """What is stored for one id, newest first, as one owner sees it."""

    applying: list[Record]  # only the first is served
    set_aside: list[Record]  # made for other content of the user's files
    foreign: list[Record]  # made for these files, by another owner
    carried: Record | None = None  # what still holds of the newest that is set aside

    @property
    def served(self) -> Record | None:
        return self.applying[0] if self.applying else self.carried

    @classmethod
    def of(cls, id: str, found: ModelFiles, state: State, owner: str) -> "Records":
        records = cls([], [], [])
        aliased = state.records(found.alias) if found.alias else []
        for record in (*state.records(id), *(r for r in aliased if _fits(r, found))):
            if record.owner in (None, owner):
                (records.applying if _fits(record, found) else records.set_aside).append(record)
            elif found.is_model and _fits(record, found):
                records.foreign.append(record)
        if records.set_aside:
            return replace(records, carried=_carried(records.set_aside[0], found, owner))
        return records

    def notices(self) -> list[str]:
        notices = []
        if self.set_aside:
            notices.append(
                "the model's file changed, so the changes stored for the earlier file are set aside"
            )
        for record in () if self.applying else self.foreign:
            path = "the whole folder" if record.owner == FOLDER else f"the lone file {record.owner}"
            notices.append(f"the changes stored while serving {path} apply only there")
        return notices


def make_plans(
    scanned: Mapping[str, ModelFiles],
    state: State,
    store: Store,
    owner: str,
    device: str = "cpu",
    last: Mapping[str, Plan] | None = None,
) -> dict[str, Plan]:
    """An id whose files cannot be read just now keeps its `last` plan, or else fails."""
    plans = {}
    for id in sorted({*scanned, *state.ids()}):
        found = scanned.get(id, ModelFiles())
        try:
            if (why := found.unreadable) is None:
                records = Records.of(id, found, state, owner)
                record = records.served or Record()
                before = last.get(id) if last else None
                if plan := make_plan(id, found, record, store, device, before):
                    # Without its file, nobody can tell which changes apply.
                    stored = [] if found.is_downloading or found.error else records.notices()
                    plans[id] = replace(plan, notices=[*plan.notices, *stored])
                continue
        except OSError as error:
            why = cannot_read(error)
        if last and id in last:
            plans[id] = replace(last[id], unreadable=why)
        elif found.is_model or any(r.owner in (None, owner) for r in state.records(id)):
            plans[id] = Plan(id, found, {1: LoadSpec(_NO_FILE)}, error=why, unreadable=why)
    return plans


def make_plan(
    id: str,
    found: ModelFiles,
    record: Record,
    store: Store,
    device: str = "cpu",
    before: Plan | None = None,
) -> Plan | None:
    """None if there is nothing of that id to serve. Raises OSError if a file cannot be read."""
    notices = [f"{name} is ignored: it has the same id" for name in found.shadowed]
    files = {number: file for number, file in found.versions if number not in record.withdrawn}
    repository, settings, error = None, _NO_SETTINGS, None
    is_awaited = found.is_downloading or found.error is not None
    has_repository = record.imported or found.triton
    try:
        if has_repository:
            repository = Repository(found, record, store)
            files = repository.versions
        settings = _own_settings(found)
        if repository:
            settings = repository.translate(settings)
            notices += repository.notices(id, settings.device or device)
    except InvalidSettings as refusal:
        error = str(refusal)
    uploads = {n: UserFile(store.file(name), None) for n, name in record.uploads.items()}
    own = files
    files = own | uploads
    if settings.steps and (files or is_awaited):
        error = error or "it has steps, but there is a model file too; remove one"
    elif not (files or is_awaited) and is_pipeline(
        found, settings, error, bool(before and before.is_pipeline)
    ):
        spec = LoadSpec(_NO_FILE, settings=settings, is_pipeline=True)
        number = repository.ensemble_version if repository else 1
        return Plan(id, found, {number: spec}, record.unloaded, notices, error=error, record=record)
    is_downloading = found.is_downloading and not files
    # A remote settings file that is refused fails its id, so that the reason is shown.
    is_refused = error and (has_repository or found.has_remote_config)
    if not files and (is_awaited or is_refused):
        files, error = {1: _NO_FILE}, error or found.error
    elif found.error:
        notices.append(found.error)
    versions = {}
    for number, file in sorted(files.items()):
        is_alone = number in uploads or bool(file.beside)
        # A lone upload has no files beside it, so it takes those of another version.
        described = file if number not in uploads else own[max(own)] if own else None
        if archive := record.archives.get(number):
            described = UserFile(store.file(archive.folder) / archive.model, None)
            if archive.folder == record.uploads.get(number):
                file, is_alone = described, False
        spec = LoadSpec(file, is_alone, settings)
        if described is not None and described is not _NO_FILE:
            folders = own_folders(described.path.parent)
            spec = replace(
                spec, text_files=find_text_files(folders), image_files=find_image_files(folders)
            )
        if (resize := record.resizes.get(number)) and not error and not spec.admits(resize):
            notices.append(
                f"the shapes in the model's settings file changed, so the stored resize of "
                f"version {number} is set aside"
            )
            resize = None
        versions[number] = replace(spec, resize=resize)
    reserve = repository.reserve if repository else ()
    plan = Plan(id, found, versions, record.unloaded, notices, reserve, error, record=record)
    return replace(plan, is_downloading=is_downloading and not error) if versions else None


def _own_settings(found: ModelFiles) -> ModelSettings:
    if found.config is None:
        return _NO_SETTINGS
    settings, name = _settings(found.config), found.config.path.name
    for key in _LOCAL_ONLY if found.has_remote_config else ():
        if getattr(settings, key) not in (None, []):
            raise InvalidSettings(
                f"{name}: `{key}` is not allowed in a settings file from a remote source",
                hint="put it in a local ID.toml that names the model with `source`",
            )
    if settings.source is None:
        return settings
    if found.versions and not found.is_linked:
        raise InvalidSettings(f"{name} has a `source`, but there is a model file too; remove one")
    # So that a URL can be signed again without a load, and its secrets go no further.
    return settings.model_copy(update={"source": None})


def _fits(stored: Record, found: ModelFiles) -> bool:
    """Whether the user's files are still those that these changes were made to."""
    overrides_other = stored.imported is not None and stored.imported.base != found.triton_digest()
    if overrides_other or stored.base != found.digest():
        return False
    return not (stored.uploads and stored.base_data) or stored.base_data == data_digest(found)


def _carried(stored: Record, found: ModelFiles, owner: str) -> Record | None:
    """A version that was kept from callers stays so, while its own file is the same."""
    if stored.imported or not (stored.staged or stored.withdrawn):
        return None
    same = found.unchanged_since(stored.base)
    staged, withdrawn = ([n for n in ns if n in same] for ns in (stored.staged, stored.withdrawn))
    if not (staged or withdrawn) or len(withdrawn) == len(found.versions):
        return None
    return Record(owner=owner, base=found.digest(), staged=staged, withdrawn=withdrawn)


@lru_cache(maxsize=4096)
def _settings(file: UserFile) -> ModelSettings:
    return read_settings(file.path)
