"""One model's versions and settings, under its config.pbtxt or an imported configuration."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from shapeserve.errors import InvalidSettings, quote
from shapeserve.files import list_folder
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.config.state_settings import DeclaredState
from shapeserve.serving.sources.filesystem import is_version, versions_in
from shapeserve.serving.sources.source import ModelFiles, UserFile
from shapeserve.serving.sources.triton.config import MODEL_FILE, TritonConfig
from shapeserve.serving.sources.triton.reading import read_file, read_json
from shapeserve.serving.state.schema import Record
from shapeserve.serving.state.store import Store

_MAX_NOTICED = 32
_LABEL_FILE = re.compile(r".*(label|class|synset).*\.txt", re.IGNORECASE)


class Repository:
    """Raises `InvalidSettings`. No configuration hides an upload, so those are left out here."""

    def __init__(self, found: ModelFiles, record: Record, store: Store) -> None:
        self._found, self._record = found, record
        if imported := record.imported:
            self._config = config = read_json(imported.config)
        else:
            assert found.triton
            self._config = config = read_file(found.triton)
        stored = imported.files if imported else {}
        self._files = {name: store.file(file) for name, file in stored.items()}
        with self._naming_the_config():
            self._present = present = _present(config, found, record, self._files)
        self.versions = {number: present[number] for number in config.choose_versions(present)}
        # The versions on offer once the newest is deleted.
        others = present.keys() - {max(self.versions, default=0)}
        self.reserve = tuple(config.choose_versions(others))

    def translate(self, own: ModelSettings) -> ModelSettings:
        """The configuration as settings. `own`, from ID.toml, wins where both say something."""
        config = self._config
        with self._naming_the_config():
            if not (self.versions or self._record.uploads or config.steps):
                raise InvalidSettings(_why_none(config, self._present))
            label_files = {o: self._label_file(name) for o, name in config.label_files.items()}
        # Triton completes a partial configuration from the graph, and may then decide to batch.
        has_batch_axis = True if config.max_batch_size else False if config.is_complete else None
        forbids_batching = has_batch_axis is False and own.batching is None
        translated: dict[str, object] = {
            "threads": own.threads or config.threads,
            "device": own.device or ("cpu" if config.kinds == {"KIND_CPU"} else None),
            "max_batch_size": own.max_batch_size or config.max_batch_size or None,
            "declared": config,
            "has_batch_axis": has_batch_axis,
            "instances": config.instances,
            "max_queue": config.max_queue,
            "priority_levels": config.priority_levels,
            "default_priority": config.default_priority,
            "label_files": label_files,
            # Its clients expect a version that the policy names to answer without a load.
            "keeps_versions_loaded": config.versions != 1,
        }
        if config.steps:
            outputs = [tensor.name for tensor in config.outputs]
            translated |= {"steps": [*config.steps], "outputs": outputs}
        if sequences := config.sequences:
            with self._naming_the_config():
                state = {name: self._located(each) for name, each in sequences.state.items()}
            translated |= {
                "state": state | own.state,
                "controls": sequences.controls,
                "sequence_idle_seconds": own.sequence_idle_seconds or sequences.idle_seconds,
            }
        if forbids_batching:
            why = f"max_batch_size is 0 in {config.origin}"
            translated |= {"batching": False, "why_unbatched": why}
        return own.model_copy(update=translated)

    @property
    def ensemble_version(self) -> int:
        """An ensemble's numbered folders are empty."""
        names = [e.name for e in list_folder(self._found.folder)] if self._found.folder else []
        numbers = [int(name) for name in names if is_version(name)]
        return max(self._config.choose_versions(numbers), default=1)

    def _located(self, state: DeclaredState) -> DeclaredState:
        if state.file is None:
            return state
        name, folder = state.file.as_posix(), self._found.folder
        path = self._files.get(name) if self._files or folder is None else folder / name
        if path is None:
            raise InvalidSettings(f"data_file {quote(name)} is not among the model's files")
        return state.model_copy(update={"file": path})

    def notices(self, id: str, device: str) -> list[str]:
        config, uploads, notices = self._config, self._record.uploads, []
        if config.ignored:
            more = ", and more" if len(config.ignored) > _MAX_NOTICED else ""
            shown = ", ".join(config.ignored[:_MAX_NOTICED])
            notices.append(f"these settings change no result, and are ignored: {shown}{more}")
        if config.name not in ("", id):
            notices.append(f"the name {quote(config.name)} is ignored: the model's id is {id!r}")
        named = config.versions if isinstance(config.versions, tuple) else ()
        if missing := sorted(set(named).difference(self.versions, uploads)):
            notices.append(f"version_policy names versions that are not there: {quote(missing)}")
        if config.versions not in (None, 1) and set(uploads).difference(named):
            notices.append("version_policy does not apply to uploaded versions")
        if "KIND_GPU" in config.kinds and device == "cpu":
            notices.append("KIND_GPU runs on --device, which is the CPU")
        return [f"{config.origin}: {notice}" for notice in notices]

    def _label_file(self, name: str) -> Path:
        if name in self._files:
            return self._files[name]
        if self._files or self._found.folder is None:
            raise InvalidSettings(f"label_filename {quote(name)} is not among the model's files")
        if self._record.imported and not _is_meant_as_labels(name, self._found):
            raise InvalidSettings(
                f"label_filename {quote(name)} is not known to be a label file",
                hint="a load may name one that config.pbtxt names, one that it sends, "
                "or a .txt file with 'label', 'class' or 'synset' in its name",
            )
        return self._found.folder / name

    @contextmanager
    def _naming_the_config(self) -> Iterator[None]:
        try:
            yield
        except InvalidSettings as error:
            raise InvalidSettings(f"{self._config.origin}: {error}") from error


def _present(
    config: TritonConfig, found: ModelFiles, record: Record, files: Mapping[str, Path]
) -> dict[int, UserFile]:
    if files:
        versions = _imported_versions(files, config.model_file or MODEL_FILE)
    elif record.imported and found.folder:
        # The folder was listed for the file that its own configuration names.
        versions = versions_in(found.folder, config.model_file)
    elif record.imported and config.model_file:
        raise InvalidSettings("default_model_filename needs a model with a folder of its own")
    else:
        versions = dict(found.versions)
    return {number: file for number, file in versions.items() if number not in record.withdrawn}


def _imported_versions(files: Mapping[str, Path], model_file: str) -> dict[int, UserFile]:
    versions = {}
    for name, path in files.items():
        version, _, inner = name.partition("/")
        if is_version(version) and inner in (model_file, f"{model_file}/{MODEL_FILE}"):
            folder = f"{PurePosixPath(name).parent}/"
            beside = ((n.removeprefix(folder), p) for n, p in files.items() if n.startswith(folder))
            versions[int(version)] = UserFile(path, None, beside=tuple(beside))
    return versions


def _why_none(config: TritonConfig, present: Collection[int]) -> str:
    if present:
        return f"version_policy names none of the versions {sorted(present)}"
    return f"no numbered folder holds {quote(config.model_file or MODEL_FILE)}"


def _is_meant_as_labels(name: str, found: ModelFiles) -> bool:
    """Every caller sees a model's labels, and its folder may also hold hooks or a key."""
    with suppress(InvalidSettings):  # a bad config.pbtxt names none
        if found.triton and name in read_file(found.triton).label_files.values():
            return True
    return _LABEL_FILE.fullmatch(PurePosixPath(name).name) is not None
