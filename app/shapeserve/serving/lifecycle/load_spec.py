"""All that decides how one version of a model loads."""

from dataclasses import dataclass, field
from pathlib import Path

from shapeserve.formats.model_file import ModelFile
from shapeserve.formats.readers import FileReader, Reader
from shapeserve.runtime.resize.variants import ResizeOptions
from shapeserve.serving.cache.prepared_copy import CopyReader, PreparedCopy
from shapeserve.serving.config.model_settings import ModelSettings
from shapeserve.serving.sources.source import UserFile
from shapeserve.serving.state.schema import StoredResize
from shapeserve.tensors.shapes import Shape


@dataclass(frozen=True)
class LoadSpec:
    """Equal specs give the same model."""

    file: UserFile
    is_alone: bool = False  # whether it may refer to no file in its folder
    settings: ModelSettings = field(default_factory=ModelSettings)
    resize: StoredResize | None = None
    text_files: tuple[Path, ...] = ()  # a load watches their content
    image_files: tuple[Path, ...] = ()  # likewise
    is_pipeline: bool = False  # then it has no file

    def reader(self, copy: PreparedCopy | None = None) -> Reader:
        """Of the prepared copy, or else of the user's own files."""
        if copy is not None:
            return CopyReader(copy, is_named=not self.is_alone)
        return FileReader(self.file.path, alone=self.is_alone, beside=dict(self.file.beside))

    def open(self, reader: Reader, keys: tuple[bytes, ...]) -> ModelFile:
        interface = self.settings.declared.interface if self.settings.declared else None
        return ModelFile(reader, keys, entry=self.file.entry, interface=interface)

    def resize_to_store(self, shapes: dict[str, Shape], options: ResizeOptions) -> StoredResize:
        declared = self.settings.declared.inputs_text() if self.settings.declared else ""
        return StoredResize.of(shapes, options, self.settings.inputs_text(), declared)

    def admits(self, resize: StoredResize) -> bool:
        """Whether the shapes that are configured are still those that `resize` was made under."""
        now = self.resize_to_store({}, ResizeOptions())
        return (resize.config_inputs, resize.triton_inputs) == (
            now.config_inputs,
            now.triton_inputs,
        )
